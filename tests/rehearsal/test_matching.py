"""The simulation of NCCL's order, on logs written by hand."""

import pytest

from rlhf_ray.rehearsal.matching import CollectiveLog, Operation, OperationPart, find_mismatch


def reduce(group="a", what="4 float32"):
    return Operation("task", group, (0, 1), (OperationPart("all-reduce", what),))


def messages(*parts, group="a"):
    return Operation(
        "task", group, (0, 1), tuple(OperationPart(kind, what, peer) for kind, what, peer in parts)
    )


def verdict(*events):
    return find_mismatch({rank: CollectiveLog(events=list(own)) for rank, own in enumerate(events)})


SEND = [messages(("send", "1", 1)), messages(("send", "1", 0))]
RECEIVE = [messages(("receive", "1", 1)), messages(("receive", "1", 0))]


@pytest.mark.parametrize(
    "events",
    [
        ([reduce(), 0], [reduce(), 0]),
        (
            [reduce("a"), reduce("b"), 0, 1],
            [reduce("b"), reduce("a"), 0, 1],
        ),  # neither waits before both are out
        ([SEND[0], RECEIVE[0], 1], [RECEIVE[1], SEND[1], 1]),
        (
            [messages(("send", "1", 1), ("receive", "2", 1)), 0],
            [messages(("send", "2", 0), ("receive", "1", 0)), 0],
        ),
        ([reduce(), 0, SEND[0], 2],),  # its peer has no log
    ],
)
def test_these_meet(events):
    assert verdict(*events) is None


@pytest.mark.parametrize(
    ("events", "message"),
    [
        (([reduce(), 0], []), "rank 0 in task for the all-reduce of 4 float32"),
        (([reduce("a"), 0, reduce("b"), 2], [reduce("b"), 0, reduce("a"), 2]), "wait forever"),
        (([reduce()], [reduce(what="8 float32")]), "4 float32 on rank 0 meets the all-reduce of 8 float32"),
        (([SEND[0], RECEIVE[0]], [SEND[1], RECEIVE[1]]), "wait forever"),  # each receive queues behind a send
        (
            ([SEND[0]], [messages(("receive", "2", 0))]),
            "send of 1 to rank 1 on rank 0 meets the receive of 2",
        ),
    ],
)
def test_these_do_not(events, message):
    assert message in verdict(*events)


def test_groups_must_be_created_in_one_order():
    groups = [((0, 1), "nccl"), ((1, 2), "gloo")]
    assert "same order" in find_mismatch({0: CollectiveLog(groups), 1: CollectiveLog(groups[::-1])})
