"""The progress bar of `train`."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from rich import progress
from rich.console import Console

from ..solvers import Solver


@contextmanager
def progress_bar(solver: Solver) -> Iterator[None]:
    """Below the log, on a terminal only. On a GPU, the loss is the one last displayed."""
    if not sys.stderr.isatty():
        yield
        return
    bar = progress.Progress(
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TextColumn("loss {task.fields[loss]}"),
        progress.TimeRemainingColumn(),
        progress.TextColumn("left"),
        console=Console(file=sys.stderr, soft_wrap=True, highlight=False),
        refresh_per_second=2,
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
    )
    task = bar.add_task("", total=solver.param.max_iter, loss="-")

    def start() -> None:
        if solver.iter > bar.tasks[0].completed + 1:  # resumed
            bar.reset(task, completed=solver.iter)

    def advance() -> None:
        bar.update(task, completed=solver.iter + 1)
        if solver.device.type == "cpu":
            bar.update(task, loss=f"{solver.loss:.4g}")

    def record(name: str, value: float, iteration: int) -> None:
        if name == "train/total_loss":
            bar.update(task, loss=f"{value:.4g}")

    solver.add_callback(start, advance)
    solver.add_recorder(record)
    with bar:
        yield
