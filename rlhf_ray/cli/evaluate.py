"""`rlhf-ray eval`."""

import json
import math
from pathlib import Path
from typing import Annotated

import typer

from ..errors import JobError
from .arguments import JobFile, Overrides


def evaluate(
    job_file: JobFile,
    overrides: Overrides = None,
    model: Annotated[
        str | None,
        typer.Option(
            metavar="PATH", help="A model, an export, a checkpoint or a run. By default, the job's actor."
        ),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the metrics as JSON.")] = False,
    samples: Annotated[Path | None, typer.Option(metavar="FILE.parquet", help="Save the responses.")] = None,
) -> None:
    """Evaluate a model on a job's held-out rows, and train nothing."""
    from ..jobfile import load_job

    job = load_job(job_file, overrides or [])
    if samples and (samples.is_dir() or not samples.absolute().parent.is_dir()):
        raise JobError(f"--samples: {samples} is not a file in a folder that exists.")
    import pyarrow.parquet as pq

    from ..launch.evaluate_job import evaluate_job

    metrics, table = evaluate_job(job, model)
    if as_json:
        print(
            json.dumps(
                {name: value if math.isfinite(value) else None for name, value in metrics.items()}, indent=1
            )
        )
    else:
        print(
            *(f"{name:<{max(map(len, metrics))}}  {metrics[name]:.4g}" for name in sorted(metrics)), sep="\n"
        )
    if samples and table is not None:
        pq.write_table(table, samples)
