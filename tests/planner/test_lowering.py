import networkx as nx
import pytest

from jobs.benchmarks.flows import fixed_work, grpo
from planner.dataflow.graph import Call, Dataflow, DataflowModel
from planner.dataflow.tasks import lower_to_tasks, unroll
from planner.errors import PlanError
from planner.geometry.layout import Placement
from planner.hardware.cluster import Cluster
from tests.placements import random_placements

from .jobs import HOST, TINY, TINY_PPO


def on(flow, **devices):
    return {call.name: Placement(range(at := devices.get(call.name, 0), at + 1)) for call in flow.placed}


def test_edges_follow_from_names():
    assert set(TINY_PPO.graph.successors("actor_gen")) >= {"reward_inf", "ref_inf", "critic_inf"}
    assert not nx.has_path(TINY_PPO.graph, "actor_train", "critic_train")


def test_a_cycle_and_a_missing_input_are_named():
    first, second = Call("a", "infer", "m", ("y",), ("x",)), Call("b", "map", None, ("x",), ("y",))
    with pytest.raises(PlanError, match="a -> b -> a"):
        Dataflow({"m": DataflowModel(TINY)}, (first, second))
    with pytest.raises(PlanError, match="reads 'y'"):
        Dataflow({"m": DataflowModel(TINY)}, (first,))


def test_only_trained_models_in_another_place_are_transferred():
    assert not [name for name in lower_to_tasks(TINY_PPO, on(TINY_PPO)) if ">" in name]
    tasks = lower_to_tasks(TINY_PPO, on(TINY_PPO, actor_gen=1, ref_inf=1))
    assert [name for name in tasks if ">" in name] == ["actor_train>actor_gen"]


@pytest.mark.parametrize("staleness", [0, 1, 2])
def test_generation_reads_exactly_the_version_that_its_staleness_allows(staleness):
    flow = grpo(TINY, fixed_work(4, 8, 8), staleness=staleness)
    dag = unroll(lower_to_tasks(flow, on(flow, actor_gen=1)), range(8))
    transfer = (5, "actor_train>actor_gen")
    assert nx.has_path(dag, (4 - staleness, "actor_train"), transfer)
    assert nx.has_path(dag, transfer, (5 - staleness, "actor_train"))
    assert nx.has_path(dag, transfer, (5, "actor_gen"))
    assert not nx.has_path(dag, (5 - staleness, "actor_train"), (5, "actor_gen")) or staleness == 0
    assert nx.has_path(dag, (5, "actor_gen"), (6, "actor_train>actor_gen"))


def test_every_plan_unrolls_into_a_dag_that_orders_readers_around_the_update():
    for seed in range(20):
        dag = unroll(
            lower_to_tasks(TINY_PPO, random_placements(TINY_PPO, Cluster(1, 4, HOST), seed)), range(3)
        )
        assert nx.is_directed_acyclic_graph(dag)
        assert nx.has_path(dag, (0, "critic_train"), (1, "critic_inf"))
        assert nx.has_path(dag, (1, "critic_inf"), (1, "critic_train"))
