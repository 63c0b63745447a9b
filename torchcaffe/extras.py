"""Optional dependencies."""

from importlib import import_module
from typing import Any

from .errors import UsageError


def require(module: str, extra: str) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        raise UsageError(
            f"this needs {module.partition('.')[0]} ({error}); install torchcaffe's [{extra}] "
            f'extra, for example with `pip install ".[{extra}]"` in a clone'
        ) from None
