"""What became of each file of a folder, as a table and as JSON."""

import json
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from torchcaffe.errors import printable, printable_lines

Status = Literal["converted", "failed", "skipped"]


@dataclass
class Outcome:
    status: Status
    prototxt: Path | None = None
    weights: Path | None = None
    paired_by: str | None = None
    output: Path | None = None
    relative_error: float | None = None
    reason: str | None = None
    warnings: list[str] = field(default_factory=list)


def print_json(outcomes: Sequence[Outcome]) -> None:
    print(json.dumps([asdict(outcome) for outcome in outcomes], indent=2, default=str))


def print_table(outcomes: Sequence[Outcome], folder: Path) -> None:
    def short(path: Path | None) -> str:
        return printable(str(path.relative_to(folder))) if path else ""

    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for heading in ("Prototxt", "Weights", "Paired by", "Result", "Difference"):
        table.add_column(heading, overflow="fold")
    for row in outcomes:
        error = "" if row.relative_error is None else f"{row.relative_error:.1e}"
        cells = (short(row.prototxt), short(row.weights), row.paired_by or "", row.status, error)
        table.add_row(*map(Text, cells))
    Console(file=sys.stdout, width=None if sys.stdout.isatty() else 10_000).print(table)
    for row in sorted(outcomes, key=lambda row: row.status == "failed"):
        if row.reason:
            name = short(row.prototxt or row.weights)
            print(f"{row.status} {name}: {printable_lines(row.reason)}")
    counts = Counter[str](row.status for row in outcomes)
    print(", ".join(f"{counts[status]} {status}" for status in ("converted", "failed", "skipped")))
