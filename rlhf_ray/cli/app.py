"""The list of commands."""

import typer

from .check import check
from .evaluate import evaluate
from .export import export
from .plan import plan
from .profile import profile
from .report import report
from .serve import serve
from .train import train

app = typer.Typer(
    help="RLHF training on Ray, on the fastest execution plan that fits.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)

for command in (train, plan, check, profile, export, report, serve):
    app.command()(command)
app.command("eval")(evaluate)
