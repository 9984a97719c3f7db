"""On which nodes each reward runs, in a run with helpers.

Every reward runs on the driver's node, whose files and local servers it may need. Nothing can show that another node
would give the same scores, so only the user's `all_nodes` spreads a function. As a guard, such a node must first load
it, and then give the same scores to two samples whose scores differ.
"""

import logging
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import cloudpickle
import ray

from ..errors import JobError, StepError
from ..experiment.scorers import scorer_factories
from ..experiment.setup import ExperimentSetup
from ..worker.helper import MapRequest, MapResult

log = logging.getLogger(__name__)


class Helper(NamedTuple):
    actor: Any  # a SampleHelper
    host: str
    first_on_node: bool


class RewardHosts:
    def __init__(
        self,
        setup: ExperimentSetup,
        helpers: Sequence[Helper],
        wait_for: Callable[[Helper, ray.ObjectRef], Any],
    ) -> None:
        """Starts the rewards. The first helper is on the driver's node. Raises JobError if one cannot start there."""
        self._wait_for = wait_for
        home, *others = (helper for helper in helpers if helper.first_on_node)
        self._hosts: dict[str, list[Helper]] = {}  # by reward
        self._untried: dict[str, list[Helper]] = {}
        for name, factory in scorer_factories(setup).items():
            spreads = setup.resolved.graph.reward_functions[name].all_nodes
            pickled = _pickle_factory(name, factory)
            candidates = [home, *others] if spreads else [home]
            starting = [helper.actor.start_scorer.remote(name, pickled) for helper in candidates]
            problems = list(map(wait_for, candidates, starting))
            if problems[0]:
                raise JobError(problems[0])
            self._hosts[name] = [home]
            self._untried[name] = []
            for helper, problem in zip(candidates[1:], problems[1:], strict=True):
                if problem:
                    log.warning("The reward %s will not run on %s: %s", name, helper.host, problem)
                else:
                    self._untried[name].append(helper)

    def hosts_of(self, name: str) -> list[Helper]:
        return list(self._hosts[name])

    def try_other_nodes(self, request: MapRequest, result: MapResult) -> None:
        """Has each node that is yet untried score the best and the worst of these samples, if their scores differ."""
        name = request.node.name
        if not self._untried[name]:
            return
        key = request.node.outputs[0].key
        scores = {
            id: verdict.score for id, verdict in result.columns[key].items() if not math.isnan(verdict.score)
        }
        if len(set(scores.values())) < 2:
            return
        ids = sorted([min(scores, key=scores.__getitem__), max(scores, key=scores.__getitem__)])
        trials = [
            (helper, helper.actor.run_map.remote(request.of_samples(ids))) for helper in self._untried[name]
        ]
        self._untried[name] = []
        for helper, trial in trials:
            try:
                verdicts = self._wait_for(helper, trial).columns[key]
            except StepError:
                verdicts = {}
            if all(id in verdicts and verdicts[id].score == scores[id] for id in ids):
                self._hosts[name].append(helper)
            else:
                log.warning(
                    "The reward %s will not run on %s, where it gives other scores than on this node.",
                    name,
                    helper.host,
                )


def _pickle_factory(name: str, factory: Callable) -> bytes:
    try:
        return cloudpickle.dumps(factory)
    except Exception as error:  # an object may refuse in any way
        raise JobError(
            f"Reward {name}: it cannot be sent to another process ({error}). Put it in a file and give FILE.py:name."
        ) from None
