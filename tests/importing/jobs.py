"""Imports a command line, and gives what the job then computes."""

import shlex

import torch

from rlhf_ray.engines.messages import Outputs
from rlhf_ray.graph.nodes import MapNode
from rlhf_ray.importing.command import import_job
from rlhf_ray.jobfile import load_job

from ..algorithms.test_peers import GIVEN, MASK

VERL = (
    "algorithm.adv_estimator=grpo data.train_files=rows.parquet data.val_files=held_out.parquet "
    "actor_rollout_ref.model.path=Qwen/Qwen3-8B actor_rollout_ref.rollout.n=4 trainer.logger=console"
)
OPENRLHF = (
    "--actor.model_name_or_path Qwen/Qwen3-8B --reward.remote_url reward.py --data.prompt_dataset rows.jsonl "
    "--rollout.n_samples_per_prompt 4 --vllm.num_engines 8 --train.colocate_all"
)
TRL = (
    "grpo --model_name_or_path Qwen/Qwen3-0.6B --dataset_name rows.jsonl --reward_funcs accuracy_reward "
    "--nproc_per_node 1"
)
BASES = {"verl": VERL, "openrlhf": OPENRLHF, "trl": TRL}


def words_of(peer, more=""):
    more = more.replace("A.", "actor_rollout_ref.") if peer == "verl" else more
    return shlex.split(f"{BASES[peer]} {more}")


def imported(folder, peer, more="", device=None):
    """The job, as `train` would load it."""
    file = folder / f"job{len(list(folder.glob('job*.yaml')))}.yaml"
    import_job(peer, words_of(peer, more), file, device)
    return load_job(file)


def loss_and_gradient(job):
    """Of the job's own train call, on the tensors that the peers get too."""
    node = job.experiment().setup.resolved.graph.nodes["actor_train"]
    logprobs = GIVEN["logprobs"].clone().requires_grad_()
    arguments = {key: GIVEN[key] for key in {*node.arguments, "old"}}
    terms, _ = node.loss(Outputs(MASK, logprobs * MASK, GIVEN["entropy"]), **arguments)
    value = (terms[MASK] if node.unit == "token" else terms).mean()
    return value.item(), torch.autograd.grad(value, logprobs)[0].flatten().tolist()


def advantages_of(job):
    """Runs the functions between the job's reward and its advantages, in the order of its graph."""
    nodes = job.experiment().setup.resolved.graph.nodes
    functions = {name: node.compute.function for name, node in nodes.items() if is_plain_map(node)}
    rewards = GIVEN["rewards"]
    if "sum_kl_penalty" in functions:
        pairs = zip(GIVEN["old"], GIVEN["ref"], MASK, strict=True)
        penalties = [functions["sum_kl_penalty"](old[mask], ref[mask]) for old, ref, mask in pairs]
        rewards = functions["add_penalty"](rewards, torch.zeros(8), torch.tensor(penalties))
    advantages = torch.cat([functions["group_advantages"](group)[0] for group in rewards.view(2, 4)])
    if "standardise_over_tokens" in functions:
        advantages = functions["standardise_over_tokens"](advantages, rewards, MASK.sum(1))[0]
    return advantages.tolist()


def is_plain_map(node):
    return isinstance(node, MapNode) and hasattr(node.compute, "function")
