"""What a step's samples cost beside the devices: host memory on each node that runs a call, and CPU time."""

from ..dataflow.graph import Call, CallWorkload, Dataflow
from ..engines.rollouts import step_cohorts
from .machine import Machine

# Seconds of one thread for a token, as `jobs.benchmarks.driver_load` measures them.
DECODE_SECONDS = 1e-6
DEAL_SECONDS = 2e-8
MAP_SECONDS = 2e-8
# The same for a sample, of a reward whose time is not given. It is that of verl's checker of maths in RLinf's run.
REWARD_SECONDS = 2.5e-3

HELPERS_PER_NODE = 8  # the most processes that do such work
CORES_PER_HELPER = 4

# Counted from the columns of PPO, which has the most. Each is held once in Ray's object store and once as arrays.
_SAMPLE_BYTES = 2048  # Python's objects for a sample's ten or so arrays, its text and its numbers
_TOKEN_BYTES = 10  # an id and a mask
# Beside those: its id again, two log-probs, a count, a value, an advantage and a return.
_RESPONSE_TOKEN_BYTES = 56
_PAUSED_EPISODE_BYTES = 5 * 2**20  # of its processes, as `jobs.benchmarks.long_episodes` measures them


def map_seconds(machine: Machine, work: CallWorkload) -> float:
    """Of a map in one step, with its further rounds. Helpers share its work on tokens, and a GPU node has them all."""
    helpers = HELPERS_PER_NODE
    if not machine.gpu:
        helpers = min(helpers, max(1, machine.hardware.cores // CORES_PER_HELPER))
    extra_share = work.extra_rounds * work.extra_groups / max(1, work.groups)
    return (work.seconds + machine.serial(work.helper_seconds) / helpers) * (1 + extra_share)


def sample_bytes(flow: Dataflow) -> float:
    """With a lag or partial rollouts, the samples of later steps wait beside those of this one."""
    generated = [call for call in flow.placed if call.kind == "generate"]
    total = 0.0
    for call in generated or sorted(flow.placed, key=lambda call: call.work.sequences)[:1]:
        work = call.work
        tokens = _TOKEN_BYTES * (work.prompt_tokens + work.response_tokens)
        each = _SAMPLE_BYTES + tokens + _RESPONSE_TOKEN_BYTES * work.response_tokens
        held_steps = call.staleness + (1 + work.slices) / 2
        total += (work.sequences * each + 2 * work.all_route_bytes) * held_steps + _paused_episodes(
            work
        ) * _PAUSED_EPISODE_BYTES
    held_steps = 1 + max((call.staleness + call.work.slices for call in generated), default=1)
    return total + held_steps * sum(_feature_bytes(flow, call) for call in flow.placed if call.is_tower)


def _feature_bytes(flow: Dataflow, call: Call) -> float:
    """What a tower's call gives in one step, in 16 bits. It may run a step ahead."""
    images = call.work.images
    tower = flow.shape(call).tower
    assert images and tower
    return 2 * call.work.groups * images.per_row * images.tokens * tower.feature_width


def _paused_episodes(work: CallWorkload) -> float:
    """Between two steps. All are counted on each node, since one may be the only that can play them."""
    if work.episodes is None or work.slices == 1:
        return 0.0
    cohorts = step_cohorts(work)
    return min(float(cohorts.samples[cohorts.drawn > 0].sum()), work.episodes.max_paused)
