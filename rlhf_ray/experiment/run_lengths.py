"""The lengths of the responses that a run has drawn, as the planner takes them."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from planner.dataflow.graph import Quantiles
from planner.dataflow.lengths import measure_lengths

from ..errors import JobError

LATEST_STEPS = 8  # responses change as a model learns
_COLUMNS = ["row", "response_ids", "turns", "loss_mask"]


def lengths_of(steps: Sequence[pa.Table]) -> tuple[Quantiles, float]:
    """Their quantiles and their correlation within a group, from some steps' samples."""
    lengths = np.concatenate([pc.list_value_length(step["response_ids"]).to_numpy() for step in steps])
    firsts = [np.flatnonzero(np.diff(step["row"].to_numpy(), prepend=-1, append=-1)) for step in steps]
    return measure_lengths(lengths, int(np.gcd.reduce(np.concatenate(firsts))))


def turns_of(steps: Sequence[pa.Table]) -> tuple[float, float] | None:
    """An episode's mean turns, and the share of its response that is sampled. None if samples have no turns."""
    if "turns" not in steps[0].column_names:
        return None
    samples = pa.concat_tables(step.select(["turns", "loss_mask"]) for step in steps)
    share = pc.mean(pc.list_flatten(samples["loss_mask"]).cast(pa.int8())).as_py()
    return max(1.0, pc.mean(samples["turns"]).as_py()), share or 1.0


def for_lengths(samples: pa.Table) -> pa.Table:
    return samples.select([name for name in _COLUMNS if name in samples.column_names])


def samples_in_folder(folder: str) -> list[pa.Table]:
    files = sorted(Path(folder).glob("samples/*.parquet"), key=lambda file: (len(file.name), file.name))
    if not files:
        raise JobError(
            f"workload.new_tokens: {folder} is not the folder of a run that has drawn samples. Give such a folder, "
            "a mean, or quantiles such as {0.5: 465, 0.9: 1041}."
        )
    try:
        return [_read(file) for file in files[-LATEST_STEPS:]]
    except (OSError, pa.ArrowException) as error:
        raise JobError(f"workload.new_tokens: the samples in {folder} cannot be read: {error}") from None


def _read(file: Path) -> pa.Table:
    return pq.read_table(file, columns=_COLUMNS if "turns" in pq.read_schema(file).names else _COLUMNS[:2])
