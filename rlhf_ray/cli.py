"""The command line. Each command imports what it needs, so that none pays for another's libraries."""

import json
import logging
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

from . import _refuse_shadowed_planner
from .errors import JobError, RunError
from .imports import without_collections
from .profile import command as profile_command
from .profile.cache import profiled
from .report import command as report_command
from .serve import command as serve_command

app = typer.Typer(
    help="RLHF training on Ray, on the fastest execution plan that fits.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)

JobFile = Annotated[Path, typer.Argument(metavar="JOB.yaml", help="The job file.")]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Overrides: dotted keys with YAML values."),
]


@app.command()
def train(job_file: JobFile, overrides: Overrides = None) -> None:
    """Plan a job and run it. With the same output folder, it resumes."""
    with without_collections():
        from .job import load_job
        from .progress import progress_bar

        job = load_job(job_file, overrides or [])
        from . import training
    with progress_bar() as progress:
        training.train(job, progress)


@app.command()
def plan(
    job_file: JobFile,
    overrides: Overrides = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the plan as JSON.")] = False,
    out: Annotated[Path | None, typer.Option(metavar="PLAN.json", help="Save the plan.")] = None,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a page that explains it.")] = None,
    sweep: Annotated[
        str | None, typer.Option(metavar="8,16,32", help="Compare these numbers of devices instead.")
    ] = None,
    rehearse: Annotated[
        bool,
        typer.Option("--rehearse", help="Dry-run a GPU plan: check its collectives and trace its memory."),
    ] = False,
) -> None:
    """Search for the fastest plan that fits, and explain it. Needs no Ray, GPU or weights."""
    from planner import report, search

    from .job import load_job

    job = load_job(job_file, overrides or [])
    experiment = job.experiment()
    cluster = job.cluster.resolve()
    options: dict[str, Any] = {"seed": job.seed, "dtype_bytes": experiment._dtype_bytes}
    if sweep is not None:
        if (
            out
            or html
            or rehearse
            or not all(size.strip().isdigit() and int(size) for size in sweep.split(","))
        ):
            raise JobError(
                "--sweep takes numbers of devices, such as 8,16,32, and no --out, --html or --rehearse."
            )
        sizes = [int(size) for size in sweep.split(",")]
        rows = search.sweep(experiment._flow_on(cluster), profiled(cluster), sizes, **options)
        if as_json:
            print(
                json.dumps(
                    [{"devices": on.size, "plan": best and best.to_dict()} for on, best in rows], indent=1
                )
            )
        else:
            Console().print(report.explain_sweep(rows, job.steps or 1000))
        return
    found = experiment.plan(cluster, job.plan, streaming=job.streaming)
    try:
        if out:
            found.save(out)
        if html:
            html.write_text(report.html(found, experiment._dataflow), encoding="utf-8")
    except OSError as error:
        raise JobError(f"Cannot write {error.filename}: {error.strerror}.") from None
    if rehearse:
        from .rehearsal import command

        command.run(experiment, found, as_json)
        return
    if as_json:
        print(json.dumps(found.to_dict(), indent=1))
        return
    Console().print(report.explain(found, experiment._dataflow))
    if job.plan == "search" and (
        lagged := search.lagged_step_seconds(experiment._flow_on(cluster), found, **options)
    ):
        Console().print(f"\n{report.explain_lag(found, lagged)}", markup=False, highlight=False)


@app.command()
def check(job_file: JobFile, overrides: Overrides = None) -> None:
    """Read all the data, try the rewards, and show one example with its trained tokens marked."""
    from .check import check_job
    from .job import load_job

    check_job(load_job(job_file, overrides or []), Console())


app.command()(profile_command.profile)
app.command()(report_command.report)
app.command()(serve_command.serve)


def main() -> None:
    log = logging.getLogger(__package__)
    log.handlers, log.propagate = [logging.StreamHandler(_Stderr())], False
    log.setLevel(logging.INFO)
    wrong_input: tuple[type[Exception], ...] = (JobError,)
    try:
        _refuse_shadowed_planner()
        from planner.errors import PlanError

        wrong_input += (PlanError,)
        app(prog_name="rlhf-ray")
    except wrong_input as error:
        _fail(error, 2)
    except (RunError, OSError) as error:
        _fail(error, 1)


def _fail(error: Exception, status: int) -> None:
    print(f"Error: {error}", file=sys.stderr)
    sys.exit(status)


class _Stderr:
    """Whatever `sys.stderr` is at the time: the progress bar replaces it, to keep lines above itself."""

    def write(self, text: str) -> None:
        sys.stderr.write(text)

    def flush(self) -> None:
        sys.stderr.flush()
