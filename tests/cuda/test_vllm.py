"""The makers' vLLM starts, sleeps, takes new weights from another process, and generates, at real widths.

`test_train.py` has it compile and capture graphs. Here it does neither, which would take minutes for each family.
"""

from collections import Counter

import pytest
import torch

from planner.geometry.shards import is_trained, logical_tensors, parameter_count
from rlhf_ray.engines.generation.protocol import GenerationRequest
from rlhf_ray.engines.messages import SamplingParams, StopStrings
from rlhf_ray.models.exporting.export import adapted_modules, write_adapter
from rlhf_ray.models.spec import LoraSpec

from .conftest import ON_NULL_GPU
from .processes import in_new_process
from .vllm_engines import DEVICE, PROMPT, generate, started, used_bytes

pytestmark = pytest.mark.timeout(1500)


def count_loader_calls(model, calls):
    def counted(loader):
        return lambda *arguments, **options: calls.update(["loader"]) or loader(*arguments, **options)

    for parameter in model.parameters():
        if hasattr(parameter, "weight_loader"):
            parameter.weight_loader = counted(parameter.weight_loader)


def sleep_update_and_generate(family):
    with started(family, updates=2) as (engine, spec):
        awake = used_bytes()
        engine.sleep()
        assert awake - used_bytes() > 2 * parameter_count(spec.shape)
        engine.prepare_update()
        engine.update_weights()

        calls = Counter()
        engine._llm.apply_model(lambda model: count_loader_calls(model, calls))
        held = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        engine.update_weights()
        # Neither grows with the experts: it copies in batches, straight from the sender's buffer.
        assert calls["loader"] < 10
        assert torch.cuda.max_memory_allocated() - held < 2**27

        assert [len(response.tokens) for response in generate(engine, SamplingParams(6))] == [6, 6]
        (model,) = engine._llm.apply_model(lambda model: model)
        features = torch.zeros(1, spec.shape.hidden, dtype=torch.bfloat16, device=DEVICE)
        assert model.compute_logits(features).dtype == torch.float32
        return {
            module.attn_backend.get_name() for module in model.modules() if hasattr(module, "attn_backend")
        }


@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "nemotron_h"])
def test_a_recurrent_family(family):
    assert in_new_process(sleep_update_and_generate, family)


def test_latent_attention_has_a_kernel_of_its_own_and_needs_no_topk_method():
    (backend,) = in_new_process(sleep_update_and_generate, "deepseek_v3")
    assert "MLA" in backend and backend != "TRITON_MLA"


def order_of_sinks_and_their_use():
    """FlashInfer, which takes gpt-oss on Blackwell, copies the sinks when vLLM has an attention kernel prepare."""
    with started("gpt_oss") as (engine, _):
        (model,) = engine._llm.apply_model(lambda model: model)
        layers = [
            module for module in model.modules() if hasattr(module, "sinks") and hasattr(module, "attn")
        ]
        seen = {}
        for layer in layers:
            layer.attn.impl.process_weights_after_loading = lambda *_, layer=layer: seen.update(
                {layer: layer.sinks.untyped_storage().data_ptr() in written}
            )
        written = set()
        with WritesTo(written):
            engine.update_weights()
        assert len(generate(engine, SamplingParams(6))) == 2
        return list(seen.values())


class WritesTo(torch.utils._python_dispatch.TorchDispatchMode):
    def __init__(self, addresses):
        super().__init__()
        self.addresses = addresses

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        if "copy_" in function.__name__:
            for target in torch.utils._pytree.tree_leaves(arguments[0]):
                if type(target) in (torch.Tensor, torch.nn.Parameter) and not types:
                    self.addresses.add(target.untyped_storage().data_ptr())
        return function(*arguments, **options or {})


def test_sinks_are_loaded_before_an_attention_kernel_copies_them():
    assert in_new_process(order_of_sinks_and_their_use) == [True, True]


def routes_and_masks():
    with started("qwen3_moe", records_routes=True, returns_masks=True) as (engine, _):
        engine.update_weights()
        nucleus = SamplingParams(12, top_p=0.9, records_routes=True)
        whole = generate(engine, nucleus)
        greedy = generate(engine, SamplingParams(3, temperature=0, records_routes=True))
        every_token = StopStrings((b"x",), dict.fromkeys(range(160_000), b"x"))
        stopped = generate(
            engine, SamplingParams(12, 4, top_p=0.9, stop_strings=every_token, records_routes=True)
        )
        engine.turn([GenerationRequest(PROMPT, [0], [10], nucleus, interruptible=True)], steps=8)
        return whole, greedy, stopped, engine.withdraw()


def test_routes_and_the_count_of_kept_tokens_come_also_with_a_sample_that_is_cut_short():
    whole, greedy, stopped, (paused,) = in_new_process(routes_and_masks)
    assert [len(response.tokens) for response in (*whole, *greedy, *stopped)] == [12, 12, 3, 3, 5, 5]
    assert 0 < len(paused.tokens) < 12 and not paused.finished
    for response in (*whole, *stopped, paused):
        assert response.routes.shape == (len(response.tokens), 8)
        assert len(response.kept) == len(response.tokens)
        assert ON_NULL_GPU or response.kept.min() > 0


def adapt_experts_model(folder):
    with started("qwen3_moe", updates=0, lora=LoraSpec(4)) as (engine, spec):
        dims = logical_tensors(spec.shape)
        adapter = {
            name: torch.zeros(size).bfloat16() for name, size in dims.items() if is_trained(spec.shape, name)
        }
        write_adapter(spec, adapter, folder)
        engine.sleep()
        engine.prepare_update()
        engine.update_adapter(str(folder))
        assert len(generate(engine, SamplingParams(3))) == 2
        (model,) = engine._llm.apply_model(lambda model: model)
        wrapped = [name for name, module in model.named_modules() if hasattr(module, "lora_a_stacked")]
        return adapted_modules(spec), wrapped, list(model.lora_manager.get_adapter(1).loras)


def test_a_model_with_experts_takes_adapters_for_its_attention_alone(tmp_path):
    sent, wrapped, applied = in_new_process(adapt_experts_model, tmp_path)
    attention = "model.layers.0.self_attn"
    assert sent == [f"{attention}.{name}_proj" for name in "koqv"]
    assert sorted(wrapped) == sorted(applied) == [f"{attention}.o_proj", f"{attention}.qkv_proj"]
