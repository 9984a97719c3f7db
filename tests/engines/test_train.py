"""Faults that users of other systems report, as far as they concern one update."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from planner.geometry.layout import Layout
from rlhf_ray.engines import head
from rlhf_ray.engines.infer import infer
from rlhf_ray.engines.messages import AdamWConfig, Objective, SamplingParams, TokenBatch
from rlhf_ray.engines.replica import Replica
from rlhf_ray.engines.training import gradients
from rlhf_ray.engines.training.trainer import Trainer
from rlhf_ray.errors import JobError
from rlhf_ray.models.ops import matmul

from . import plain, ranks


def trainer_of(spec, dtype=torch.float32, adamw=ranks.UNCLIPPED, **options):
    return Trainer(Replica(spec, ranks.alone(), dtype=dtype), adamw, replace(ranks.ONE, **options))


def gradient(spec, layout, results, zero=0):
    moments = ranks.whole(spec, layout, [result["exp_avg"] for result in results], sharded=zero > 0)
    return plain.as_stored(spec, moments, factor=2)


def test_the_split_does_not_change_the_loss(model):
    def terms(indices, outputs):
        losses = torch.tensor([10.0, 0.0])[indices, None] + 0 * outputs.logprobs
        return losses, {"by_token": losses, "by_sample": losses[:, 0]}

    batch = ranks.sequences([(2, [1]), (2, [9])])
    for budget in (4, 100):
        metrics = trainer_of(model(), micro_batch_tokens=budget).update(batch, Objective(terms), 0.0)
        assert [metrics[key] for key in ("loss", "by_token", "by_sample")] == pytest.approx([1, 1, 5])


def test_masks_come_from_roles_and_not_from_ids(model):
    tokens = [np.array([5, 2, 6, 7, 2], np.int32), np.array([5, 2, 6, 7, 2, 9, 4], np.int32)]
    masks = [np.array([0, 0, 0, 1, 1], bool), np.array([0, 1, 0, 0, 1, 0, 0], bool)]
    batch = TokenBatch([*tokens, tokens[0]], [*masks, np.zeros(5, bool)], np.zeros(3, int))
    found = ranks.joined([ranks.run_infer(ranks.alone(), model(), batch, "logprobs")])
    assert [len(row) for row in found] == [2, 2, 0]
    plain.assert_close(found, [row.detach() for row in plain.logprobs(plain.load(model().path), batch)])


@pytest.mark.parametrize("zero", [0, 1, 3])
def test_ranks_with_unequal_or_no_work(pool, model, zero):
    def terms(indices, outputs):
        return -outputs.logprobs.sum().view(1), {}

    # One group of three long sequences that may not be split, one short sequence, and nothing.
    spec, batch = model(), ranks.sequences([(1, [29, 29, 29]), (1, [1])])
    reference = plain.load(spec.path)
    (-torch.cat(plain.logprobs(reference, batch)).sum() / 2).backward()
    options = {"zero": zero, "micro_batch_tokens": 32}
    results = pool.run(ranks.run_train, Layout(dp=3), spec, batch, Objective(terms, "group"), **options)
    expected = plain.stored(reference, gradients=True)
    torch.testing.assert_close(gradient(spec, Layout(dp=3), results, zero), expected, atol=1e-4, rtol=1e-3)


def with_small_buckets(mesh, *args, **options):
    """Also reduces as on CUDA, keeps only some logits, and takes the tuned products at any size."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gradients, "BUCKET_ELEMENTS", 2000)
        patch.setattr(gradients, "SCATTERING_DEVICES", ("cpu",))
        patch.setitem(head.CHUNK_LOGITS, "cpu", 700)
        patch.setattr(head, "KEPT_LOGITS", 1500)
        patch.setattr(head, "RANKED_LOGITS", 1)
        patch.setattr(matmul, "SMALL_WEIGHT", 1)
        return ranks.run_train(mesh, *args, **options)


@pytest.mark.parametrize(("family", "zero"), [("gemma2", 0), ("llama", 1)])
def test_gradients_under_a_truncated_distribution_in_small_chunks(pool, model, family, zero):
    sampling = SamplingParams(min_new_tokens=2, temperature=0.5, top_k=200, stop_ids=(2, 150), vocab=270)
    spec, batch = model(family), replace(ranks.sequences(), sampling=sampling)
    reference, terms, entropies = plain.load(spec.path), [], []
    for number, (tokens, mask) in enumerate(zip(batch.tokens, batch.mask, strict=True)):
        logits, targets = plain.distributions(reference, tokens, mask) / 0.5, plain.ids(tokens[mask]).T
        allowed = (torch.arange(logits.shape[1]) < 270).repeat(len(logits), 1)
        allowed[:2, [2, 150]] = False
        allowed &= logits >= logits.masked_fill(~allowed, -torch.inf).topk(200).values[:, -1:]
        logprobs = logits.masked_fill(~allowed.scatter(1, targets, True), -torch.inf).log_softmax(-1)
        terms.append(-np.sin(number + 1) * logprobs.gather(1, targets))
        entropies.append(torch.special.entr(logprobs.detach().exp()).sum(-1))
    torch.cat(terms).mean().backward()
    layout = Layout(dp=2, tp=2)
    results = pool.run(with_small_buckets, layout, spec, batch, zero=zero)
    expected = plain.stored(reference, gradients=True)
    torch.testing.assert_close(gradient(spec, layout, results, zero), expected, atol=1e-5, rtol=1e-3)
    assert results[0]["metrics"][0]["entropy"] == pytest.approx(torch.cat(entropies).mean().item(), rel=1e-5)


def test_sequences_that_are_not_needed_count_but_do_not_run(model):
    batch, seen = ranks.sequences(), []
    needed = np.arange(len(batch)) % 2 == 0

    def terms(indices, outputs):
        seen.extend(indices)
        return outputs.logprobs * torch.tensor(needed[indices, None]), {}

    some = ranks.run_train(ranks.alone(), model(), batch, Objective(terms, needed=needed))
    assert sorted(seen) == np.flatnonzero(needed).tolist()
    every = ranks.run_train(ranks.alone(), model(), batch, Objective(terms))
    torch.testing.assert_close(some["exp_avg"], every["exp_avg"])
    none = ranks.run_train(ranks.alone(), model(), batch, Objective(terms, needed=needed & False))
    assert none["metrics"] == [{"loss": 0, "grad_norm": 0, "nonfinite": 0, "skipped": 0}]


def test_a_shared_prefix_is_computed_once(model):
    trainer, rows = trainer_of(model()), []
    trainer.replica.model.register_forward_pre_hook(lambda _, args: rows.append(len(args[0].tokens)))
    trainer.update(ranks.sequences([(20, [3, 5, 4])]), ranks.WEIGHTED, 0.0)
    assert rows == [20 + 2 + 4 + 3]


@pytest.mark.parametrize("family", ["llama", "qwen3_next"])
@pytest.mark.parametrize(
    ("groups", "masked", "rows"),
    [
        ([(20, [3, 5, 4])], [0], 20 + 4 + 3),
        ([(20, [3, 5, 4]), (20, [3, 5, 4])], [1, 5], 16 + (4 + 2 + 3) + (4 + 2 + 4)),
        ([(20, [3, 5]), (20, [3, 5]), (20, [3, 5])], [2, 3], 16 + 2 * (4 + 2 + 4)),
    ],
)
def test_masked_samples_leave_a_prefix_shared(model, family, groups, masked, rows):
    spec, batch, passes = model(family), ranks.sequences(groups, stem=16), []
    for index in masked:
        batch.mask[index][:] = False
    trainer = trainer_of(spec)
    trainer.replica.model.register_forward_pre_hook(lambda _, args: passes.append(len(args[0].tokens)))
    trainer.update(batch, ranks.WEIGHTED, 0.0)
    assert passes == [rows]

    reference = plain.load(spec.path)
    terms = [-np.sin(number + 1) * row for number, row in enumerate(plain.logprobs(reference, batch))]
    torch.cat(terms).mean().backward()
    found = gradient(spec, Layout(), [ranks.run_train(ranks.alone(), spec, batch)])
    torch.testing.assert_close(found, plain.stored(reference, gradients=True), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("cause", ["infinite", "veto"])
def test_all_ranks_skip_together(pool, model, cause):
    def infinite(indices, outputs):
        return outputs.logprobs * torch.tensor(np.where(indices == 3, np.inf, 1))[:, None].float(), {}

    vetoed = replace(ranks.WEIGHTED, skip=lambda metrics: metrics["entropy"] > 0)
    objective, layout = Objective(infinite) if cause == "infinite" else vetoed, Layout(dp=2, pp=2)
    before = pool.run(ranks.run_train, layout, model(), ranks.sequences(), steps=0, zero=1)
    after = pool.run(ranks.run_train, layout, model(), ranks.sequences(), objective, zero=1)
    for old, new in zip(before, after, strict=True):
        assert (new["metrics"][0]["skipped"], new["metrics"][0]["nonfinite"]) == (1, cause == "infinite")
        for key in ("replica", "exp_avg", "exp_avg_sq", "updates"):
            torch.testing.assert_close(new[key], old[key], atol=0, rtol=0)


def test_small_updates_are_not_rounded_away_across_a_resume(model):
    def terms(indices, outputs):
        return outputs.scores, {}

    spec, batch = model("gpt2", labels=1, head="value"), ranks.sequences([(1, [1])])
    trainer = trainer_of(spec, torch.bfloat16, AdamWConfig(max_grad_norm=None))
    start = trainer.state()["weights"]["norm_bias"].clone()  # its gradient is the head, which hardly moves
    assert torch.equal(start, plain.load(spec.path, classifier=True).transformer.ln_f.bias)
    for step in range(200):
        if step == 100:
            replica = Replica(spec, ranks.alone(), dtype=torch.bfloat16, load=False)
            old, trainer = trainer, Trainer(replica, trainer.adamw, ranks.ONE)
            trainer.offload()
            replica.offload()
            for key, tensors in trainer.state().items():
                for name, tensor in tensors.items():
                    tensor.copy_(old.state()[key][name])
            trainer.updates = old.updates
            trainer.refresh()
        trainer.update(batch, Objective(terms, "sample"), lr=1e-6)
    moved = (trainer.state()["weights"]["norm_bias"] - start).abs()
    assert moved.median().item() == pytest.approx(2e-4, rel=0.02)


def overwritten(mesh, spec, offload):
    replica, batch = Replica(spec, mesh, dtype=torch.float32, sharded=True), ranks.sequences()
    infer(replica, batch, "logprobs", ranks.placed(mesh, zero=3))
    if offload:
        replica.offload()
        replica.offload()
    for tensor in replica.weights().values():
        tensor.mul_(0.5)
    return infer(replica, batch, "logprobs", ranks.placed(mesh, zero=3))


@pytest.mark.parametrize("offload", [False, True])
def test_overwritten_weights_take_effect(pool, model, offload):
    reference = plain.load(model().path).requires_grad_(False)
    for parameter in reference.parameters():
        parameter.mul_(0.5)
    found = ranks.joined(pool.run(overwritten, Layout(dp=2), model(), offload))
    plain.assert_close(found, plain.logprobs(reference, ranks.sequences()))


def test_the_load_balancing_loss_is_transformers_for_each_sequence(pool, model):
    from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

    spec, batch, layout = model("mixtral", balance_coef=0.5), ranks.sequences(), Layout(tp=2, pp=2)
    reference, losses = plain.load(spec.path), []
    for tokens in batch.tokens:
        logits = reference(plain.ids(tokens[:-1]), output_router_logits=True).router_logits
        losses += [load_balancing_loss_func((layer,), 5, 2) / 2 for layer in logits]  # theirs is 2 at balance
    balance = torch.stack(losses).mean()
    (plain.weighted_loss(reference, batch) + 0.5 * balance).backward()
    results = pool.run(ranks.run_train, layout, spec, batch, micro_batch_tokens=24)
    assert results[0]["metrics"][0]["balance_loss"] == pytest.approx(balance.item(), rel=1e-5)
    expected = plain.stored(reference, gradients=True)
    torch.testing.assert_close(gradient(spec, layout, results), expected, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("layout", [Layout(tp=2, pp=2), Layout(dp=2, cp=2, ep=2)], ids=str)
def test_the_z_loss_is_transformers_summed_over_layers(pool, model, layout):
    from transformers.models.switch_transformers.modeling_switch_transformers import router_z_loss_func

    spec = model("mixtral", router_z_coef=0.2)
    batch = ranks.sequences()
    reference = plain.load(spec.path)
    losses = []
    for tokens in batch.tokens:
        logits = reference(plain.ids(tokens[:-1]), output_router_logits=True).router_logits
        losses.append(sum(router_z_loss_func(layer[None]) for layer in logits))
    (plain.weighted_loss(reference, batch) + 0.2 * torch.stack(losses).mean()).backward()
    results = pool.run(ranks.run_train, layout, spec, batch, micro_batch_tokens=24, recompute=True)
    expected = plain.stored(reference, gradients=True)
    torch.testing.assert_close(gradient(spec, layout, results), expected, atol=1e-5, rtol=1e-3)


def test_the_load_balancing_loss_keeps_its_weight_when_samples_are_left_out(pool, model):
    spec, batch, layout = model("mixtral", balance_coef=0.5), ranks.sequences(), Layout(dp=2)
    kept = TokenBatch(batch.tokens[:3], batch.mask[:3], batch.groups[:3])
    tied = Objective(ranks.no_terms, "token", np.arange(len(batch)) < 3)
    found = gradient(spec, layout, pool.run(ranks.run_train, layout, spec, batch, tied))
    wanted = gradient(
        spec, layout, pool.run(ranks.run_train, layout, spec, kept, Objective(ranks.no_terms, "token"))
    )
    torch.testing.assert_close(found, wanted, atol=1e-6, rtol=1e-3)
    assert max(tensor.abs().max() for tensor in wanted.values()) > 1e-3


def test_tokens_outside_the_vocabulary_are_refused(model):
    batch = TokenBatch([np.array([1, 9999], np.int32)], [np.array([False, True])], np.zeros(1, int))
    with pytest.raises(JobError, match="vocabulary"):
        ranks.run_infer(ranks.alone(), model(), batch, "logprobs")
