"""`rlhf-ray export`."""

from pathlib import Path
from typing import Annotated

import typer


def export(
    run: Annotated[
        Path, typer.Argument(metavar="RUN", help="A run's output folder, or one of its checkpoints.")
    ],
    out: Annotated[Path, typer.Option(metavar="PATH", help="The folder to write.")],
    step: Annotated[
        str | None, typer.Option(metavar="N|best", help="By default, the newest that is kept.")
    ] = None,
    role: Annotated[
        str | None, typer.Option(help="Which model, such as critic. By default, the actor.")
    ] = None,
) -> None:
    """Write a kept checkpoint as a model that plain transformers loads. Needs no Ray or GPU."""
    from ..output.offline_export import export_checkpoint, find_checkpoint

    export_checkpoint(find_checkpoint(run, step), out.absolute(), role)
    print(out)
