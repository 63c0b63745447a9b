"""The type of the NumPy arrays that files and users hand over."""

from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]
