"""What drafts tokens for a generate call, as the planner sees it."""

from dataclasses import dataclass
from typing import Literal

from ..shapes.model import ModelShape

DrafterKind = Literal["suffix", "head", "model"]

# Of one token, until a run has measured it. That of suffixes is SmolLM2's at temperature 1.
ASSUMED_ACCEPTANCE: dict[DrafterKind, float] = {"suffix": 0.35, "head": 0.75, "model": 0.7}


@dataclass(frozen=True)
class Drafter:
    """What drafts for a generate call. A head is one more layer on the model's own hidden states."""

    kind: DrafterKind
    acceptance: float  # the chance that a draft is right, if those before it are
    shape: ModelShape | None = None  # of a small model
    builtin_only: bool = (
        False  # the job has not asked for it, so it drafts only where the tokens stay the same
    )
    # Pairs, with rising rows: what drafts add to a pass as a run has measured it, over the estimate of that.
    cost_ratios: tuple[tuple[float, float], ...] = ()
