"""Mean average precision, from DetectionEvaluate's rows, as the SSD fork's solver finds it."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..core.arrays import Array
from ..errors import UnsupportedError, did_you_mean, quoted
from ..log import logger

AP_VERSIONS = ("Integral", "MaxIntegral", "11point", "101point")  # the last is Cascade R-CNN's
ROW_LENGTH = 5


def check_ap_version(name: str) -> None:
    if name not in AP_VERSIONS:
        hint = did_you_mean(name, AP_VERSIONS)
        raise UnsupportedError(f"ap_version is {name!r}{hint}, not one of {quoted(AP_VERSIONS)}")


class Precisions(NamedTuple):
    """Each class's average precision, or None where it has no detections."""

    by_class: dict[int, float | None]

    @property
    def mean(self) -> float:
        return sum(filter(None, self.by_class.values())) / max(1, len(self.by_class))

    def log(self, per_class: bool) -> None:
        """What the fork logs before the mean."""
        for label, precision in self.by_class.items():
            if precision is None:
                logger.warning("Missing true_pos for label: %d", label)
            elif per_class:
                logger.info("class%d: %g", label, precision)


def precisions(batches: list[Tensor], ap_version: str) -> Precisions:
    """Rows are (-1, class, truths, -1, -1) and (image, class, score, is true, is false)."""
    rows = torch.cat(batches).numpy(force=True)
    is_count = rows[:, 0] == -1
    counts, found = rows[is_count], rows[~is_count]
    found = found[found[:, 3:].any(axis=1)]  # the rest met a difficult truth
    found = found[np.lexsort((-found[:, 2], found[:, 1]))]  # stable, as in the fork
    labels = np.unique(counts[:, 1])
    starts, ends = (np.searchsorted(found[:, 1], labels, side) for side in ("left", "right"))
    by_class: dict[int, float | None] = {}
    for label, start, end in zip(labels, starts, ends, strict=True):
        truths = int(counts[counts[:, 1] == label, 2].sum(dtype=np.float64))
        hits = found[start:end, 3] != 0
        by_class[int(label)] = _average_precision(hits, truths, ap_version) if end > start else None
    return Precisions(by_class)


def _average_precision(hits: Array, truths: int, ap_version: str) -> float:
    """`hits` says of each detection, from the highest score down, whether it is true."""
    if not truths:
        return 0.0
    true = hits.cumsum()
    precision = true / np.arange(1, len(hits) + 1)
    if ap_version != "Integral":
        precision = np.maximum.accumulate(precision[::-1])[::-1]
    if ap_version.endswith("Integral"):
        return float(precision[hits].sum() / truths)
    # Recalls are float32 and their thresholds float64, so a recall of exactly 0.7 misses.
    recall = (true.astype(np.float32) / np.float32(truths)).astype(np.float64)
    points = int(ap_version.removesuffix("point"))
    reached = np.searchsorted(recall, np.arange(points) / (points - 1))
    return float(np.append(precision, 0)[reached].mean())
