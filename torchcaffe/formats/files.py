"""Writing files safely, and recognising the wrong ones."""

import errno
import os
import re
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ..errors import CaffeError, UsageError
from ..limits import MAX_TEXT_BYTES

FilePath = str | os.PathLike[str]


def read_text(path: FilePath) -> str:
    return Path(path).read_text(encoding="utf-8-sig", errors="replace")


def read_prototxt(path: FilePath) -> str:
    """A net's or a solver's text. Of a file past the limit, only enough to tell that is read."""
    with Path(path).open(encoding="utf-8-sig", errors="replace") as file:
        return file.read(MAX_TEXT_BYTES + 1)


def require_file(path: FilePath, place: str = "") -> None:
    """For a path from another file, which may be a folder, a device, or no path at all."""
    if not os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises for a name that is too long)
        raise missing_file(path, place)


def missing_file(path: FilePath, place: str = "") -> FileNotFoundError:
    """For a path that another file names, which users expect to start from that file's folder."""
    notes = [place] if place else []
    if not Path(path).is_absolute():
        notes.append("as in Caffe, the path starts from the working directory")
    reason = os.strerror(errno.ENOENT) + (f" ({'; '.join(notes)})" if notes else "")
    return FileNotFoundError(errno.ENOENT, reason, str(path))


@contextmanager
def needed_by(place: str) -> Iterator[None]:
    """Add to a missing file's error who wanted it."""
    try:
        yield
    except FileNotFoundError as error:
        if error.filename is None:
            raise
        reason = f"{error.strerror}, for {place}"
        raise FileNotFoundError(error.errno, reason, error.filename) from None


@contextmanager
def replacing(path: FilePath, keep_suffix: bool = True) -> Iterator[Path]:
    """Give a temporary path, which takes the place of `path` if the block succeeds.

    Without `keep_suffix`, what a kill leaves behind matches no script's `*.solverstate`.
    """
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: its folder does not exist")
    temporary = target.with_name(f".{uuid.uuid4().hex}.tmp{Path(path).suffix * keep_suffix}")
    try:
        yield temporary
        temporary.replace(target)
    except CaffeError as error:
        error.args = (str(error).replace(str(temporary), str(path)),)
        raise
    except OSError as error:
        if error.errno and str(error.filename or temporary) == str(temporary):
            error.filename = str(path)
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
    if re.match(r"\s*<(!doctype|html|\?xml|!--|head|body)", start, re.IGNORECASE):
        return "this is a web page; download the raw file instead"
    return None


def is_binary(start: str) -> bool:
    return re.search(r"[\x00-\x08]", start) is not None
