"""Optional dependencies."""

from importlib import import_module
from typing import Any

from ..errors import UsageError

_NOTES = {
    "leveldb": ". It has wheels only for x86-64 Linux up to Python 3.12; elsewhere, install a C++ "
    "compiler and LevelDB's headers first, or use LMDB"
}


def require(module: str, extra: str) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        raise UsageError(
            f"this needs {module.partition('.')[0]} ({error}); install torchcaffe's [{extra}] "
            f'extra, for example with `pip install ".[{extra}]"` in a clone' + _NOTES.get(extra, "")
        ) from None
