"""Writing files safely, and recognising the wrong ones."""

import os
import re
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ..errors import CaffeError, UsageError

FilePath = str | os.PathLike[str]


def read_text(path: FilePath) -> str:
    return Path(path).read_text(encoding="utf-8-sig", errors="replace")


@contextmanager
def replacing(path: FilePath) -> Iterator[Path]:
    """Give a temporary path, which takes the place of `path` if the block succeeds."""
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: its folder does not exist")
    temporary = target.with_name(f".{uuid.uuid4().hex}.tmp{Path(path).suffix}")
    try:
        yield temporary
        temporary.replace(target)
    except CaffeError as error:
        error.args = (str(error).replace(str(temporary), str(path)),)
        raise
    finally:
        temporary.unlink(missing_ok=True)


def refuse_overwriting(output: FilePath, inputs: Iterable[FilePath | None]) -> None:
    for path in inputs:
        if path and Path(path).exists() and Path(output).exists() and Path(path).samefile(output):
            raise UsageError(f"{output}: this is also an input; choose another name for the output")


def failed_download(start: str) -> str | None:
    """Say so if a file that begins with `start` only stands in for the real one."""
    if not start:
        return "the file is empty; download it again"
    if start.startswith("version https://git-lfs"):
        return "this is a Git LFS pointer, not the file itself; fetch that with `git lfs pull`"
    if re.match(r"\s*<(!doctype|html)", start, re.IGNORECASE):
        return "this is a web page; download the raw file instead"
    return None


def is_binary(start: str) -> bool:
    return re.search(r"[\x00-\x08]", start) is not None
