"""The makers' vLLM with several ranks, drafters and FP8 weights, at real widths."""

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest
import torch

from planner.engines.vllm_weights import largest_bucket_elements, rank_buckets, weight_rounds
from planner.estimator.engine_costs import VLLM_FP8_BUCKETS
from planner.geometry.layout import Layout
from planner.geometry.shards import Sharding, parameter_count
from rlhf_ray.engines.messages import SamplingParams
from rlhf_ray.engines.vllm.model_view import vllm_tensors
from rlhf_ray.experiment.drafters import describe_drafter
from rlhf_ray.worker.reallocate import box_view

from .conftest import ON_NULL_GPU
from .processes import in_new_process
from .real_widths import save_model, save_zeros
from .vllm_engines import generate, started, used_bytes

pytestmark = pytest.mark.timeout(1500)

SCHEDULE = ((4, 3),)


class RankResult(NamedTuple):
    lengths: list[int]  # of its responses
    sent_over_read: float
    drafted: list[int]  # in each pass


def on_each_rank(function, spec, layout, folder, *arguments):
    with ThreadPoolExecutor(layout.size) as threads:
        ranks = [
            threads.submit(in_new_process, function, spec, layout, rank, folder / "world", *arguments)
            for rank in range(layout.size)
        ]
        return [rank.result() for rank in ranks]


def sent_masks(spec, layout, rank):
    """By the name that vLLM loads: which elements of that tensor this rank is sent."""
    target = Sharding(range(layout.size), layout)
    rounds = weight_rounds(spec.shape, Sharding(range(1)), target, 8, 2)
    for bucket, routes in zip(rank_buckets(spec.shape, layout, rank, 2), rounds, strict=True):
        for name, slot in bucket.items():
            mask = torch.zeros(slot.dims, dtype=torch.bool)
            for route in routes:
                if (route.target, route.tensor) == (rank, name):
                    box_view(mask, route.target_at, route.size).fill_(True)
            yield from vllm_tensors(spec, {name: mask}, {name: slot.first_expert})


def sent_over_read(engine, spec, layout, rank):
    """vLLM has traced which boxes its loaders read. All of them must have been sent."""
    (plan,) = engine._llm.collective_rpc(lambda worker: worker.weight_transfer_engine._loader._plan)
    sent = 0
    read = 0
    for name, mask in sent_masks(spec, layout, rank):
        sent += int(mask.count_nonzero())
        for box in plan.get_boxes(name) or ():
            part = mask[tuple(slice(*span) for span in box)]
            assert part.all(), name
            read += part.numel()
    return sent / read


def update_and_generate(spec, layout, rank, rendezvous, drafter="none", routes=False):
    options = {
        "drafter": describe_drafter(drafter, spec),
        "draft_schedule": SCHEDULE,
        "records_routes": routes,
    }
    with started(spec, layout=layout, rank=rank, rendezvous=rendezvous, **options) as (engine, _):
        engine.update_weights()
        drafted = []
        if drafter != "none":
            note_draft_lengths(engine, drafted)
        for schedule in (SCHEDULE, ((4, 2),), ()):
            engine.begin_round(schedule)
            # The second replica only serves its experts.
            is_busy = layout.coordinates(rank).dp == 0
            responses = generate(engine, SamplingParams(6, records_routes=routes)) if is_busy else []
            engine.end_round()
            assert all(len(response.routes) == 6 for response in responses if routes)
        lengths = [len(response.tokens) for response in responses]
        return RankResult(lengths, sent_over_read(engine, spec, layout, rank), drafted)


def note_draft_lengths(engine, lengths):
    (speculator,) = engine._llm.collective_rpc(lambda worker: worker.model_runner.speculator)
    propose = speculator.propose

    def propose_and_note(*arguments, **options):
        lengths.append(options["num_speculative_tokens"])
        return propose(*arguments, **options)

    speculator.propose = propose_and_note


def mtp_layer(stored):
    """DeepSeek's and GLM's, for a model of two layers."""
    vocab, hidden = stored["lm_head.weight"]
    own = {
        "eh_proj": (hidden, 2 * hidden),
        **dict.fromkeys(("embed_tokens", "shared_head.head"), (vocab, hidden)),
        **dict.fromkeys(("enorm", "hnorm", "shared_head.norm"), (hidden,)),
    }
    last = {name.replace(".layers.1.", ".layers.2."): dims for name, dims in stored.items()}
    return last | {f"model.layers.2.{name}.weight": dims for name, dims in own.items()}


def test_two_replicas_share_the_experts_of_deepseek_draft_with_its_own_head_and_record_routes(tmp_path):
    sizes = {"vocab_size": 8000, "num_nextn_predict_layers": 1}
    spec = save_model(tmp_path / "model", "deepseek_v3", more_tensors=mtp_layer, **sizes)
    ranks = on_each_rank(update_and_generate, spec, Layout(dp=2, tp=2, ep=4), tmp_path, "mtp", True)
    assert [rank.lengths for rank in ranks] == [[6, 6], [], [], []]
    # Ranks that ran the head's experts unequally often would wait for each other forever.
    assert all(rank.drafted == ranks[0].drafted for rank in ranks) and set(ranks[0].drafted) == {3, 2, 0}
    assert max(rank.sent_over_read for rank in ranks) < 1.01


def test_tp_and_pp_read_only_what_they_are_sent(tmp_path):
    # vLLM pads this vocabulary before it cuts it.
    spec = save_model(tmp_path / "model", "qwen3_moe", vocab_size=8001, num_hidden_layers=3, num_experts=16)
    ranks = on_each_rank(update_and_generate, spec, Layout(tp=2, pp=2), tmp_path)
    assert ranks[0].lengths == [6, 6]
    assert max(rank.sent_over_read for rank in ranks) < 1.01


def save_eagle3(folder, shape):
    hidden = shape.hidden
    config = {
        "architectures": ["LlamaForCausalLMEagle3"],
        "model_type": "llama",
        "num_hidden_layers": 1,
        "hidden_size": hidden,
        "intermediate_size": hidden,
        "num_attention_heads": hidden // 128,
        "max_position_embeddings": 256,  # fewer than the samples have
        "vocab_size": shape.vocab,
        "draft_vocab_size": shape.vocab,
        "eagle_aux_hidden_state_layer_ids": [0, 1, 2],
    }
    layer = {
        **{f"self_attn.{name}_proj": (hidden, 2 * hidden) for name in "qkv"},
        **dict.fromkeys(
            ("self_attn.o_proj", "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"), (hidden, hidden)
        ),
        **dict.fromkeys(("input_layernorm", "hidden_norm", "post_attention_layernorm"), (hidden,)),
    }
    stored = {f"midlayer.{name}.weight": dims for name, dims in layer.items()}
    stored |= {
        "fc.weight": (hidden, 3 * hidden),
        "norm.weight": (hidden,),
        "lm_head.weight": (shape.vocab, hidden),
    }
    save_zeros(folder, config, stored)
    return str(folder)


def sleep_with_a_head_and_round_new_weights(spec, head):
    options = {"drafter": describe_drafter(head, spec), "draft_schedule": SCHEDULE, "fp8_weights": True}
    with started(spec, updates=2, **options) as (engine, _):
        (worker,) = engine._llm.collective_rpc(lambda worker: worker)
        model = worker.get_model()
        dropped = worker._discardable_parameters(model)
        lost = [
            name
            for name, parameter in worker.get_draft_model().named_parameters()
            if parameter.untyped_storage().data_ptr() in dropped
        ]
        # That one is the target's, which each update brings.
        assert lost == ["model.embed_tokens.weight"]
        addresses = [parameter.data_ptr() for parameter in model.parameters()]
        for schedule in (SCHEDULE, ()):
            awake = used_bytes()
            engine.sleep()
            assert awake - used_bytes() > parameter_count(spec.shape)
            engine.prepare_update()
            held = torch.cuda.memory_allocated()
            torch.cuda.reset_peak_memory_stats()
            engine.update_weights()
            bucket = 2 * largest_bucket_elements(spec.shape, Layout(), 2)
            assert bucket + torch.cuda.max_memory_allocated() - held < VLLM_FP8_BUCKETS * bucket
            engine.begin_round(schedule)
            assert len(generate(engine, SamplingParams(6))) == 2
            tally = engine.end_round()
            assert any(drafted for _, drafted in tally.totals) == bool(schedule), tally
            assert ON_NULL_GPU or (tally.tried > 0) == bool(schedule)
            engine.end_call()
        # CUDA graphs hold these.
        assert [parameter.data_ptr() for parameter in model.parameters()] == addresses
        return {name: parameter.dtype for name, parameter in model.named_parameters()}


def test_a_head_outlasts_sleep_beside_weights_that_each_update_rounds_to_fp8(tmp_path):
    spec = save_model(tmp_path / "model", "qwen3_moe", num_hidden_layers=3, vocab_size=8000)
    head = save_eagle3(tmp_path / "head", spec.shape)
    dtypes = in_new_process(sleep_with_a_head_and_round_new_weights, spec, head)
    rounded = {name.split(".", 3)[3] for name, dtype in dtypes.items() if dtype == torch.float8_e4m3fn}
    assert len(rounded) == 4 and all("proj" in name or "experts" in name for name in rounded)


def follow_two_schedules(spec, drafter, eager):
    options = {"drafter": describe_drafter(drafter, spec), "draft_schedule": SCHEDULE, "returns_masks": True}
    with started(spec, eager=eager, **options) as (engine, _):
        engine.update_weights()
        drafts_by_schedule = []
        graphed = []
        if not eager:
            runner = engine._llm.llm_engine.engine_core.engine_core.model_executor.driver_worker.model_runner
            graphed = [desc.uniform_token_count for desc in runner.cudagraph_manager.graphs]
        assert eager or {1, 2, 3, 4} <= set(graphed), graphed
        for schedule in (SCHEDULE, ((4, 1),)):
            engine.begin_round(schedule)
            responses = generate(engine, SamplingParams(12, top_p=0.9))
            assert [len(response.kept) for response in responses] == [12, 12]
            totals = engine.end_round().totals[1, True]
            drafts_by_schedule.append(totals.drafts / totals.rows)
        return drafts_by_schedule


@pytest.mark.parametrize("kind, eager", [("suffix", True), ("small", False)])
def test_drafts_follow_a_new_schedule_also_under_cuda_graphs(tmp_path, kind, eager):
    spec = save_model(tmp_path / "model", "qwen3", vocab_size=8000)
    small = save_model(tmp_path / "small", "qwen2", vocab_size=8000)
    drafter = small.path if kind == "small" else kind
    assert in_new_process(follow_two_schedules, spec, drafter, eager) == [3, 1]
