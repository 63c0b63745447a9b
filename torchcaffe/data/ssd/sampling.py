"""`batch_sampler`: a random window of an image that overlaps a box as asked."""

import numpy as np

from ...core.arrays import Array
from ...errors import DefinitionError
from ...formats.schema import Message, given, optional
from .boxes import areas, extent, intersections, share

# Of those that a constraint gives, the fork heeds only the first.
_MEASURES = ("jaccard_overlap", "sample_coverage", "object_coverage")
_MOST_TRIALS = 100_000
_PAIRS_AT_A_TIME = 2**20


class Sampling:
    """Makes all the trials of all the samplers at once. Each array has an entry for each trial."""

    def __init__(self, settings: Message) -> None:
        samplers = [each for each in settings.batch_sampler if each.use_original_image]
        counts = [_trial_count(each) for each in samplers]
        if sum(counts) > _MOST_TRIALS:
            raise DefinitionError(f"the samplers' max_trials may add up to {_MOST_TRIALS} at most")
        used = [(each, count) for each, count in zip(samplers, counts, strict=True) if count]
        counts = [count for _, count in used]
        rows = np.array([_describe(each) for each, _ in used], np.float32).reshape(-1, 8)
        table = np.ascontiguousarray(rows.repeat(counts, axis=0).T)
        self._lows, self._spans = table[:2], table[2:4] - table[:2]
        self._measure, self._least, self._most, self._quota = table[4:]
        self._first_trial = np.cumsum([0, *counts])[:-1].repeat(counts)
        self._is_square: bool = settings.faceboxes

    def draw(
        self, corners: Array, height: int, width: int, rng: np.random.Generator
    ) -> Array | None:
        """One of the windows that succeed, as corners."""
        if not len(self._quota):
            return None
        windows = self._windows(height, width, rng)
        succeeds = self._measure < 0
        step = max(1, _PAIRS_AT_A_TIME // len(windows))
        for start in range(0, len(corners), step):
            succeeds |= self._meets_some(windows, corners[start : start + step])
        earlier = succeeds.cumsum() - succeeds
        found = windows[succeeds & (earlier - earlier[self._first_trial] < self._quota)]
        return found[rng.integers(len(found))] if len(found) else None

    def _windows(self, height: int, width: int, rng: np.random.Generator) -> Array:
        draws = rng.random((4, len(self._quota)), np.float32)
        scale, aspect = self._lows + self._spans * draws[:2]
        if self._is_square:
            sides = scale * np.float32(min(height, width)) / extent(height, width)[:2, None]
        else:
            root = np.sqrt(aspect.clip(scale**2, 1 / scale**2))
            sides = np.stack([scale * root, scale / root])
        sides = np.minimum(sides, 1)  # rounding can pass it
        starts = draws[2:] * (1 - sides)
        return np.concatenate([starts, np.minimum(starts + sides, 1)]).T

    def _meets_some(self, windows: Array, corners: Array) -> Array:
        common = intersections(windows, corners[:, None])
        own, theirs = areas(windows), areas(corners)[:, None]
        whole = np.where(self._measure == 1, own, own + theirs - common)
        values = share(common, np.where(self._measure == 2, theirs, whole))
        return ((self._least <= values) & (values <= self._most)).any(0)


def _measure(constraint: Message) -> str | None:
    return next((m for m in _MEASURES if given(constraint, f"min_{m}", f"max_{m}")), None)


def _trial_count(sampler: Message) -> int:
    quota = optional(sampler, "max_sample")
    if quota == 0 or (quota and not _measure(sampler.sample_constraint)):
        return min(quota, sampler.max_trials)
    return sampler.max_trials


def _describe(sampler: Message) -> list[float]:
    """The least and the largest scale and aspect; the measure and its bounds; the quota."""
    shape, constraint = sampler.sampler, sampler.sample_constraint
    if not 0 < shape.min_scale <= shape.max_scale <= 1:
        raise DefinitionError("a sampler needs 0 < min_scale <= max_scale <= 1")
    if not 0 < shape.min_aspect_ratio <= shape.max_aspect_ratio < np.inf:
        raise DefinitionError("a sampler needs 0 < min_aspect_ratio <= max_aspect_ratio")
    test = [-1.0, -np.inf, np.inf]
    if measure := _measure(constraint):
        least, most = (optional(constraint, f"{end}_{measure}") for end in ("min", "max"))
        test = [_MEASURES.index(measure), least or 0, np.inf if most is None else most]
    ranges = [shape.min_scale, shape.min_aspect_ratio, shape.max_scale, shape.max_aspect_ratio]
    return [*ranges, *test, sampler.max_sample or np.inf]
