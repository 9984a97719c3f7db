"""What the driver asks of a worker for one task of a call, and what comes back for each chunk of it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from planner.engines.drafting import DraftSchedule, DraftTally

from ..buffer.metrics import MetricTotals
from ..engines.generation.queue import GenerationRound
from ..engines.messages import DealtBatches, SamplingParams
from ..graph.columns import Columns
from ..graph.nodes import GenerateNode, InferNode, SampleId, TrainNode
from ..images.tokens import ImageInput

RowImages = Mapping[int, tuple[ImageInput, ...]]  # by row, of those that have any
FEATURES = "features"  # the column that a tower's call is given images in, and gives their features in
PACKED_IMAGES = "packed_images"  # a column of a round whose prompts a map has made


@dataclass(frozen=True)
class RoundRequest:
    """One round of a generate call. Its inputs are the prompts, and the samples' tokens so far."""

    node: GenerateNode
    sampling: SamplingParams
    stream: str = ""  # names the random stream: the seed, and training or evaluation
    round: GenerationRound = field(default_factory=GenerationRound)  # without its samples
    # The samples to draw, and the most tokens of each. By default, all samples of all prompts to their end.
    budgets: Mapping[SampleId, int] | None = None
    # By row, where its domain's responses end elsewhere than `sampling` says.
    row_samplings: Mapping[int, SamplingParams] = field(default_factory=dict)
    chunk_shares: tuple[float, ...] = ()  # of the samples, after each of which it returns a chunk early
    probes: frozenset[SampleId] = frozenset()  # samples whose log-probs are compared with a forward pass
    draft_schedule: DraftSchedule = ()  # the newest, which follows what the run has measured
    images: RowImages = field(default_factory=dict)

    @property
    def replicas(self) -> tuple[int, ...] | None:
        """The DP replicas that run it, if not all do."""
        return self.round.replicas


@dataclass(frozen=True)
class BatchRequest:
    """An infer or train call, on a step's samples or on a chunk of them."""

    node: InferNode | TrainNode
    sampling: SamplingParams | None  # of the call that drew its sequences
    lr: float = 0.0
    replicas: tuple[int, ...] | None = None  # the DP replicas that run it, if not all do
    # Rows whose gradients are taken ahead of their update: now if there are `replicas`, or else earlier.
    accumulated: frozenset[int] = frozenset()
    images: RowImages = field(default_factory=dict)


class TowerNode(NamedTuple):
    name: str  # of the call, and of the tower's role


class TowerRequest(NamedTuple):
    """The call of a frozen tower, on one DP replica's images."""

    node: TowerNode


CallRequest = RoundRequest | BatchRequest | TowerRequest


class ReplicaPart(NamedTuple):
    """A DP replica's samples of one mini-batch, or of an infer call. `dealt` counts them in this order."""

    ids: list[SampleId]
    dealt: DealtBatches


class CallInputs(NamedTuple):
    columns: Columns
    parts: tuple[ReplicaPart, ...] | None = None  # by mini-batch, if a replica is sent only its own samples


class ChunkResult(NamedTuple):
    """One rank's share. All ranks' metrics are added up, so one of them gives those that all know."""

    columns: Columns
    metrics: MetricTotals
    drafts: DraftTally | None = None  # from the first rank of a DP replica


@dataclass(frozen=True)
class TaskReport:
    """What the driver learns of a task on one device. Arrays and texts go through the object store."""

    device: int
    start: float  # seconds since the epoch
    end: float
    columns: Columns = field(default_factory=dict)  # with a `Stored` for each of those
    has_table: bool = False
    metrics: MetricTotals = field(default_factory=MetricTotals)
    sent_bytes: int = 0
    drafts: DraftTally | None = None
