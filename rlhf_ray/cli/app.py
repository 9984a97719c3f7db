"""The list of commands."""

from typing import Annotated

import typer

from ..version import __version__
from .check import check
from .evaluate import evaluate
from .export import export
from .import_job import CONTEXT, import_job
from .plan import plan
from .profile import profile
from .report import report
from .serve import serve
from .train import train

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"rlhf-ray {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """RLHF training on Ray, on the fastest execution plan that fits."""


for command in (train, plan, check, profile, export, report, serve):
    app.command()(command)
app.command("eval")(evaluate)
app.command("import", context_settings=CONTEXT)(import_job)
