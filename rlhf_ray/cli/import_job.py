"""`rlhf-ray import`."""

import logging
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

# The peer's own flags are passed on as they are.
CONTEXT = {"ignore_unknown_options": True}


class Peer(StrEnum):
    VERL = "verl"
    OPENRLHF = "openrlhf"
    TRL = "trl"


def import_job(
    peer: Annotated[Peer, typer.Argument(help="Whose arguments follow.")],
    out: Annotated[Path, typer.Option(metavar="JOB.yaml", help="The job to write. It must not exist yet.")],
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            help="Those of verl.trainer.main_ppo, of openrlhf.cli.train_ppo_ray or of `trl grpo`; or --config FILE."
        ),
    ] = None,
    device: Annotated[
        str | None, typer.Option(metavar="h100", help="The kind of GPU that the job is for.")
    ] = None,
    response_tokens: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="For the quote: the mean length of a response.")
    ] = None,
    quote: Annotated[bool, typer.Option(help="Whether to simulate the job, which reads its rows.")] = True,
) -> None:
    """Write the job that a command of verl, OpenRLHF or TRL means, and say what it will take. Starts nothing."""
    from ..importing import command
    from ..util.waiting import waiting_for

    project = command.import_job(peer.value, arguments or [], out, device)
    console = Console()
    command.print_summary(console, project.draft, out)
    if not quote:
        return
    # The quote plans several times, and says itself what it has assumed.
    planning_log = logging.getLogger("rlhf_ray.experiment")
    level = planning_log.level
    planning_log.setLevel(logging.WARNING)
    try:
        with waiting_for("Reading the rows, and simulating the job", quiet_seconds=3):
            command.print_quote(console, project, out, response_tokens)
    finally:
        planning_log.setLevel(level)
