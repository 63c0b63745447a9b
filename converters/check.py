"""Compares a conversion's result with its source."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchcaffe.core.precision import exact
from torchcaffe.core.shapes import Shape, show
from torchcaffe.errors import ConversionError
from torchcaffe.formats.files import FilePath

TOLERANCE = 1e-4
# Rounding may tip a near tie in ArgMax or Threshold. This share of their values may differ.
_TIPPED_SHARE = 1e-3


@dataclass(frozen=True)
class Check:
    """What was compared, and the largest difference: absolute, and over its output's peak."""

    compared: str
    difference: float = 0.0
    relative: float = 0.0

    def __str__(self) -> str:
        return (
            f"checked {self.compared}: largest difference {self.difference:.3g} "
            f"({self.relative:.3g} of the largest value)"
        )


def random_inputs(shapes: Mapping[str, Shape]) -> list[Tensor]:
    """Values between -1 and 1. As labels or indices they are all 0, which is always in range."""
    generator = torch.Generator().manual_seed(0)
    draws = [torch.empty(shape, dtype=torch.float32, device="cpu") for shape in shapes.values()]
    return [draw.uniform_(-0.999, 1, generator=generator) for draw in draws]


def describe(shapes: Mapping[str, Sequence[int]]) -> str:
    return ", ".join(f"{name} {show(shape)}" for name, shape in shapes.items()) or "no input"


@contextmanager
def repeatable() -> Iterator[None]:
    """Each run gives the same numbers, whatever the caller's generator or autocast."""
    with torch.random.fork_rng(devices=[]), torch.no_grad(), exact(torch.device("cpu")):
        torch.default_generator.manual_seed(0)
        yield


def compare(
    path: FilePath,
    compared: str,
    want: Mapping[str, Any],
    got: Sequence[Any],
    discrete: Collection[str] = (),
    tolerance: float = TOLERANCE,
) -> Check:
    """Raise unless every output agrees with the source's to that share of its largest value."""
    difference = relative = 0.0
    for (name, expected), actual in zip(want.items(), got, strict=True):
        expected, actual = _as_array(expected), _as_array(actual)
        if actual.shape != expected.shape:
            detail = f"has shape {show(actual.shape)} instead of {show(expected.shape)}"
            raise mismatch(path, f"with {compared}, {name!r} {detail}")
        same = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
        if name in discrete and np.count_nonzero(~same) <= _TIPPED_SHARE * same.size:
            continue
        gap = float(
            np.nan_to_num(np.abs(actual[~same] - expected[~same]), nan=np.inf, posinf=np.inf).max(
                initial=0
            )
        )
        # Pooling's empty windows hold -FLT_MAX, which would hide any difference.
        largest = float(np.abs(expected[np.abs(expected) < 1e38]).max(initial=0))
        if gap > tolerance * largest:
            detail = f"differs by up to {gap:.3g}, where its largest value is {largest:.3g}"
            raise mismatch(path, f"with {compared}, {name!r} {detail}")
        difference, relative = max(difference, gap), max(relative, gap and gap / largest)
    return Check(compared, difference, relative)


def worst(checks: Sequence[Check]) -> Check:
    return Check(
        " and ".join(check.compared for check in checks),
        max(check.difference for check in checks),
        max(check.relative for check in checks),
    )


def mismatch(path: FilePath, detail: str) -> ConversionError:
    return ConversionError(
        f"{path} was not written, because it does not match its source: {detail}. If the model "
        "is random by design, skip this check with verify=False or --no-verify"
    )


def brief_reason(error: BaseException) -> str:
    """What lies at the root of an exporter's or a runtime's error, on one line."""
    while error.__cause__:
        error = error.__cause__
    return " ".join(str(error).split())[:500]


def _as_array(values: Any) -> Any:
    if isinstance(values, Tensor):
        values = values.double().numpy(force=True)
    return np.asarray(values, np.float64)
