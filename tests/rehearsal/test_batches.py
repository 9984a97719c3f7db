"""The samples that a rehearsal makes up load a rank as much as real ones can."""

import pytest

from planner.dataflow.graph import Call, CallWorkload
from planner.geometry.layout import Placement
from rlhf_ray.rehearsal.batches import played_work


@pytest.mark.parametrize("longest, least, most", [(3000, 1, 24512), (8192, 65000, 2 * 32768)])
def test_one_group_fills_two_micro_batches_only_if_its_samples_can_be_that_long(longest, least, most):
    work = CallWorkload(1, 8, 512, 3000, max_prompt_tokens=512, max_response_tokens=longest)
    at = Placement(range(1), micro_batch_tokens=32768)
    played = played_work(Call("train", "train", "actor", work=work), at, replicas=1)
    assert least <= played.groups * (played.prompt_tokens + 8 * played.response_tokens) <= most
