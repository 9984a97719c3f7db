"""`rlhf-ray plan`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console

from ..errors import JobError
from .arguments import JobFile, Overrides

if TYPE_CHECKING:
    from planner.explain.options import PlanOption
    from planner.plan import Plan

    from ..experiment.setup import ExperimentSetup
    from ..jobfile import Job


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
    on_gpu: Annotated[
        bool,
        typer.Option(
            "--on-gpu", help="With --rehearse: also play some ranks on this machine's GPU, and time them."
        ),
    ] = False,
) -> None:
    """Search for the fastest plan that fits, and explain it. Needs no Ray, GPU or weights."""
    from planner.explain.figures import plan_figures
    from planner.explain.terminal import explain

    from ..jobfile import load_job
    from .plan_options import plan_options

    if on_gpu and not rehearse:
        raise JobError("--on-gpu is a kind of rehearsal. Give --rehearse too.")
    job = load_job(job_file, overrides or [])
    setup = job.experiment().setup
    if sweep is not None:
        sizes = [size.strip() for size in sweep.split(",")]
        if out or html or rehearse or not all(size.isdigit() and int(size) for size in sizes):
            raise JobError(
                "--sweep takes numbers of devices, such as 8,16,32, and no --out, --html or --rehearse."
            )
        _print_sweep(job, setup, [int(size) for size in sizes], as_json)
        return
    card = None
    if on_gpu:
        from ..rehearsal.on_gpu import find_card

        card = find_card()
    found = setup.plan(job.cluster.resolve(), job.plan, job.streaming)
    options = []
    shows_options = html or not (rehearse or as_json)
    if shows_options and job.plan == "search":
        options = plan_options(job_file, overrides or [], job, setup, found)
    _write_files(found, setup, options, out, html)
    if rehearse:
        from ..rehearsal.command import rehearse_and_print

        rehearse_and_print(setup, found, as_json, card)
    elif as_json:
        print(
            json.dumps(
                found.to_dict() | plan_figures(found, setup.dataflow, setup.known_steps).to_dict(), indent=1
            )
        )
    else:
        Console().print(explain(found, setup.dataflow, setup.known_steps, options))


def _print_sweep(job: "Job", setup: "ExperimentSetup", sizes: list[int], as_json: bool) -> None:
    from planner.explain.terminal import explain_sweep
    from planner.search.planning import sweep

    from ..cluster.profile_cache import with_cached_profile

    cluster = job.cluster.resolve()
    rows = sweep(
        setup.flow_on(cluster),
        with_cached_profile(cluster),
        sizes,
        seed=job.seed,
        dtype_bytes=setup.dtype_bytes,
    )
    if as_json:
        entries = [{"devices": resized.size, "plan": best and best.to_dict()} for resized, best in rows]
        print(json.dumps(entries, indent=1))
    else:
        Console().print(explain_sweep(rows, job.steps or 1000))


def _write_files(
    found: "Plan", setup: "ExperimentSetup", options: list["PlanOption"], out: Path | None, html: Path | None
) -> None:
    try:
        if out:
            found.save(out)
        if html:
            # Jinja is slow to import, and most plans are not drawn.
            from planner.explain.page import plan_page

            html.write_text(plan_page(found, setup.dataflow, setup.known_steps, options), encoding="utf-8")
    except OSError as error:
        raise JobError(f"Cannot write {error.filename}: {error.strerror}.") from None
