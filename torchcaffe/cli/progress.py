"""Progress bars. They show below the log, on a terminal only."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from rich import progress
from rich.console import Console

from ..solvers import Solver

_Item = TypeVar("_Item")


def _bar(*columns: progress.ProgressColumn) -> progress.Progress:
    return progress.Progress(
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        *columns,
        progress.TimeRemainingColumn(),
        progress.TextColumn("left"),
        console=Console(file=sys.stderr, soft_wrap=True, highlight=False),
        refresh_per_second=2,
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
    )


@contextmanager
def counted(items: Iterable[_Item], total: int) -> Iterator[Iterable[_Item]]:
    """Give the items, with a bar that follows them."""
    if not sys.stderr.isatty():
        yield items
        return
    with _bar() as bar:
        yield bar.track(items, total)


@contextmanager
def progress_bar(solver: Solver) -> Iterator[None]:
    """For `train`. On a GPU, the loss is the one last displayed."""
    if not sys.stderr.isatty():
        yield
        return
    bar = _bar(progress.TextColumn("loss {task.fields[loss]}"))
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
