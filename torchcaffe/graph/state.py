"""The state that a net is built in, and the layers that it selects."""

from collections.abc import Iterable
from dataclasses import dataclass

from ..core.options import listed
from ..errors import UsageError
from ..formats.schema import Message

Phase = str | int
TRAIN, TEST = 0, 1


@dataclass(frozen=True)
class State:
    phase: int
    level: int
    stages: frozenset[str]

    @classmethod
    def of(cls, net: Message, phase: Phase, level: int, stages: Iterable[str] | None) -> "State":
        """The caller's phase and level replace the file's. Stages add up."""
        phases = {"train": TRAIN, "test": TEST, TRAIN: TRAIN, TEST: TEST}
        key = phase.lower() if isinstance(phase, str) else phase
        if key not in phases:
            raise UsageError(f"phase must be 'train' or 'test', not {phase!r}")
        return cls(phases[key], level, frozenset({*net.state.stage, *listed(stages)}))

    @property
    def training(self) -> bool:
        return self.phase == TRAIN

    def keeps(self, layer: Message) -> bool:
        if layer.include:
            return any(map(self._meets, layer.include))
        return not any(map(self._meets, layer.exclude))

    def _meets(self, rule: Message) -> bool:
        return (
            (not rule.HasField("phase") or rule.phase == self.phase)
            and (not rule.HasField("min_level") or rule.min_level <= self.level)
            and (not rule.HasField("max_level") or rule.max_level >= self.level)
            and self.stages.issuperset(rule.stage)
            and self.stages.isdisjoint(rule.not_stage)
        )
