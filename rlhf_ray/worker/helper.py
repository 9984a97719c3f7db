"""A helper: it does the work on tokens that needs no device, so that the driver need read none.

A large run has helpers as Ray actors on its nodes. The driver has one of its own, for users' maps and for small runs.
Both run this same code, so where a map runs changes no result.
"""

import os
import sys
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import pyarrow as pa

from planner.geometry.layout import Placement
from planner.shapes.model import ModelShape

from ..buffer.metrics import MetricTotals
from ..data import Example
from ..data.responses.decoding import ResponseDecoder
from ..errors import JobError, RunError, StepError
from ..graph.columns import Columns, entries_for, split_off_bulk
from ..graph.nodes import MapContext, MapNode, SampleId, ScoreGroups
from ..images.remote import read_other_hosts
from ..models.spec import ModelSpec
from ..rewards.scores import RewardScorer
from ..util.redaction import remember_secret
from ..util.signals import end_at_sigterm
from .minibatches import deal_call
from .object_store import load_columns
from .requests import BatchRequest, CallInputs
from .sample_table import TableRequest, build_sample_table


@dataclass(frozen=True)
class HelperSetup:
    """As in `MapContext`."""

    specs: Mapping[str, ModelSpec]
    tokenizers: Mapping[str, Any]
    decoders: Mapping[str, ResponseDecoder]
    secrets: Mapping[str, str] = field(default_factory=dict, repr=False)  # each with its stand-in


class Surroundings(NamedTuple):
    """Those of the driver, in which users' reward code expects to run."""

    folder: str
    import_paths: list[str]
    variables: dict[str, str]  # empty for a helper that runs no reward
    is_home: bool  # on the driver's node, they replace its own; another node only gains those that it lacks


@dataclass(frozen=True)
class MapRequest:
    node: MapNode
    step: int
    ids: list[SampleId]
    examples: Mapping[int, Example]  # by row
    columns: Columns  # of its inputs
    state: dict[str, Any]  # its own copy
    whole_step: bool

    def of_samples(self, ids: list[SampleId]) -> "MapRequest":
        return replace(
            self,
            ids=ids,
            examples={row: self.examples[row] for row, _ in ids},
            columns={key: {id: column[id] for id in ids} for key, column in self.columns.items()},
            whole_step=False,
        )


class MapResult(NamedTuple):
    columns: Columns
    metrics: MetricTotals
    state: dict[str, Any]


class SampleHelper:
    """Several threads may call it at once."""

    def __init__(
        self,
        setup: HelperSetup,
        scorers: Mapping[str, RewardScorer] | None = None,
        score_groups: ScoreGroups | None = None,
    ) -> None:
        for secret, stand_in in setup.secrets.items():
            remember_secret(secret, stand_in)
        self._setup = setup
        self._scorers = dict(scorers or {})
        self._score_groups = score_groups

    def enter_surroundings(self, surroundings: Surroundings) -> None:
        """Takes over its process, so it is only for a helper that is an actor."""
        end_at_sigterm()
        read_other_hosts()
        if surroundings.is_home:
            rays_own = {name: value for name, value in os.environ.items() if name.startswith("RAY_")}
            os.environ.clear()
            os.environ.update(surroundings.variables | rays_own)
        for name, value in surroundings.variables.items():
            os.environ.setdefault(name, value)
        if Path(surroundings.folder).is_dir():
            os.chdir(surroundings.folder)
        sys.path += [path for path in surroundings.import_paths if path not in sys.path]

    def start_scorer(self, name: str, pickled_factory: bytes) -> str:
        """Returns why it cannot, if it cannot. The user's code may not even unpickle on this node."""
        try:
            factory: Callable[[], RewardScorer] = cloudpickle.loads(pickled_factory)
            scorer = factory()
            scorer.start()
        except Exception as error:
            return str(error) or repr(error)
        self._scorers[name] = scorer
        return ""

    def close_scorers(self) -> None:
        for scorer in self._scorers.values():
            scorer.close()

    def run_map(self, request: MapRequest) -> MapResult:
        node = request.node
        columns = load_columns(request.columns)
        inputs = [entries_for(columns, value, request.ids) for value in node.inputs]
        context = MapContext(
            step=request.step,
            ids=request.ids,
            examples=request.examples,
            specs=self._setup.specs,
            tokenizers=self._setup.tokenizers,
            decoders=self._setup.decoders,
            rewards=self._scorers,
            state=request.state,
            whole_step=request.whole_step,
            score_groups=self._score_groups,
        )
        try:
            outputs = node.compute(context, *inputs)
        except (JobError, RunError):
            raise
        except Exception:
            raise StepError(f"{node.name} failed in step {request.step}:\n{traceback.format_exc()}") from None
        results = {}
        for value, entries in zip(node.outputs, outputs, strict=True):
            results[value.key] = dict(zip(request.ids, entries, strict=True))
        metrics = MetricTotals()
        for name, number in context.metrics.items():
            metrics.add(name, number, context.weights.get(name, len(request.ids)))
        return MapResult(results, metrics, context.state)

    def run_map_into_table(self, request: MapRequest) -> tuple[MapResult, pa.Table | None]:
        """As `run_map`, with its arrays and texts apart."""
        result = self.run_map(request)
        columns, table = split_off_bulk(result.columns)
        return result._replace(columns=columns), table

    def deal_samples(
        self, request: BatchRequest, columns: Columns, shape: ModelShape, placement: Placement
    ) -> list[CallInputs] | CallInputs:
        """Ray makes an object of each replica's share. It takes no list for a single one."""
        shares = deal_call(request, load_columns(columns), shape, placement)
        return shares if len(shares) > 1 else shares[0]

    def build_table(self, request: TableRequest) -> pa.Table:
        return build_sample_table(request, self._setup.decoders[request.sampler])

    def call_function(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(*arguments)
