"""Shows a run's progress on standard error: a bar in a terminal, and one line a step in a log."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import progress
from rich.console import Console

HEADLINE = ("reward", "kl", "loss", "accuracy", "step_seconds")


@contextmanager
def progress_bar() -> Iterator[Callable[[dict[str, float], int], None]]:
    """Yields a function that takes a line of metrics, and the number of the last step."""
    console = Console(stderr=True, highlight=False, soft_wrap=True)
    columns = (
        progress.BarColumn(24),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        "{task.description}",
    )
    bar = progress.Progress(*columns, console=console, refresh_per_second=2, speed_estimate_period=3600)
    task = bar.add_task("")

    def show(metrics: dict[str, float], last: int) -> None:
        step = int(metrics["step"])
        headline = _text(metrics, [name for name in HEADLINE if name in metrics])
        evaluated = _text(
            metrics,
            [name for name in metrics if name.removeprefix("eval_") in HEADLINE and name not in HEADLINE],
        )
        if console.is_terminal:
            bar.start()
            bar.update(task, completed=step, total=last, description=headline)
            headline = ""
        if headline or evaluated:
            console.print("  ".join(filter(None, [f"step {step}/{last}", headline, evaluated])), markup=False)

    try:
        yield show
    finally:
        if console.is_terminal:
            bar.stop()


def _text(metrics: dict[str, float], names: list[str]) -> str:
    return "  ".join(f"{name} {metrics[name]:.4g}" for name in names if metrics[name] is not None)
