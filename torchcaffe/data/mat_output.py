"""DeepLab's MatWrite."""

from collections.abc import Sequence
from pathlib import Path

from torch import Tensor

from ..core.blob import to_array
from ..core.extras import require
from ..core.shapes import Shape, legacy_shape
from ..errors import DefinitionError, UsageError
from ..formats.files import FilePath, refuse_overwriting, replacing, require_file
from ..formats.schema import Message
from ..layers import Context
from ..layers.forks.segmentation.deeplab import MatWriteStandIn
from .lists import listed_lines, words


class MatWrite(MatWriteStandIn):
    """Every `period` forwards, each bottom goes to a MATLAB file as `data`, its axes reversed."""

    carries_state = True  # it counts the forwards

    def __init__(self, spec: Message, inputs: list[FilePath]) -> None:
        super().__init__(spec)
        settings = spec.mat_write_param
        self._inputs, self._source, self._period = inputs, settings.source, settings.period
        self._forwards = 0
        self._names: list[str] = []
        if self._source:
            require_file(self._source, "the source of a MatWrite")
            for number, line in listed_lines(self._source):
                name = words(line)[0]
                if len(name) <= settings.strip:
                    raise DefinitionError(f"{self._source}:{number}: strip leaves nothing of it")
                self._names.append(name[: len(name) - settings.strip])
            inputs.append(self._source)

    def caution(self, *bottoms: Shape) -> None:
        return None

    def forward(self, ctx: Context, *bottoms: Tensor) -> Sequence[Tensor]:
        for index, bottom in enumerate(() if self._forwards % self._period else bottoms):
            path = Path(f"{self.prefix}{self._name()}_blob_{index}.mat")
            refuse_overwriting(path, self._inputs)
            values = to_array(bottom).reshape(legacy_shape(tuple(bottom.shape)))
            with replacing(path) as temporary, temporary.open("wb") as file:
                require("scipy.io", "pycaffe").savemat(file, {"data": values.T})
        self._forwards += 1
        return []

    def _name(self) -> str:
        if not self._source:
            return f"iter_{self._forwards}"
        if self._forwards >= len(self._names):
            raise UsageError(
                f"{self._source} has names for only {len(self._names)} forward(s); run no more"
            )
        return self._names[self._forwards]
