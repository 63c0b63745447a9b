"""Writing files safely, and recognising the wrong ones."""

import errno
import os
import re
import shutil
import stat
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..core.limits import MAX_MESSAGE_BYTES, MAX_TEXT_BYTES
from ..errors import CaffeError, FormatError, UsageError

FilePath = str | os.PathLike[str]

# What a script was meant to fill in: ${NAME}, $NAME, {{ name }}, {% if %}, %(name)s, %d, @NAME@.
PLACEHOLDER = r"\$\{[^{}\n]{0,80}\}|\$\w+|\{\{[^{}\n]{1,80}\}\}|\{%|%\(\w+\)\w|%[sdfg]\b|@\w+@"


def read_text(path: FilePath) -> str:
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise FormatError(
            f"{path}:{line}: this is not text in UTF-8; save the file in that encoding"
        ) from None


def read_prototxt(path: FilePath) -> str:
    """A net's or a solver's text. Of a file past the limit, only enough to tell that is read."""
    # Bytes that are not UTF-8 are kept for the parser, which allows them in comments only.
    with Path(path).open(encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
        return file.read(MAX_TEXT_BYTES + 1)


def read_message(path: FilePath) -> bytes:
    """The bytes of a binary message. Errors leave it to the caller to name the file."""
    with Path(path).open("rb") as file:
        check_message_size(os.fstat(file.fileno()).st_size)
        content = file.read(-1 if Path(path).is_file() else MAX_MESSAGE_BYTES + 1)
    check_message_size(len(content))
    return content


def check_message_size(size: int) -> None:
    if size > MAX_MESSAGE_BYTES:
        raise FormatError("it is past the limit of 2 GB for Caffe's binary files; check the path")


def require_file(path: FilePath, place: str = "") -> None:
    """For a path from another file, which may be a folder, a device, or no path at all."""
    if not os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises for a name that is too long)
        raise missing_file(path, place)


def missing_file(path: FilePath, place: str = "") -> FileNotFoundError:
    """For a path that another file names, which users expect to start from that file's folder."""
    notes = [place] if place else []
    if found := re.search(PLACEHOLDER, str(path)):
        notes.append(f"if that file is a template, fill in {found[0]}")
    elif not Path(path).is_absolute():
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
    """Give a temporary file, whose content `path` gets if the block succeeds.

    A file keeps its mode and owner, and a pipe or device is written into. Without `keep_suffix`,
    what a kill leaves behind matches no script's `*.solverstate`.
    """
    check_destination(path)
    target = Path(path).resolve()
    # A link such as /dev/stdout may lead to something that has no name.
    is_stream = Path(path).exists() and not target.is_file()
    folder = Path(tempfile.gettempdir()) if is_stream else target.parent
    temporary = folder / f".{uuid.uuid4().hex}.tmp{Path(path).suffix * keep_suffix}"
    try:
        temporary.touch(0o600 if Path(path).exists() else 0o666, exist_ok=False)
        fresh = temporary.stat()
        yield temporary
        if is_stream:
            with temporary.open("rb") as source, Path(path).open("wb") as stream:
                shutil.copyfileobj(source, stream)
        else:
            _give_access(temporary, target.stat() if target.exists() else fresh)
            temporary.replace(target)
    except CaffeError as error:
        error.args = (str(error).replace(str(temporary), str(path)),)
        raise
    except OSError as error:
        if error.errno and str(error.filename or temporary) == str(temporary):
            error.filename = str(path)
        raise
    finally:
        with suppress(OSError):
            temporary.unlink()


def check_destination(path: FilePath) -> None:
    """Refuse what opening it would refuse. A rename takes no notice of a read-only file."""
    if not Path(path).resolve().parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: its folder does not exist")
    if Path(path).is_dir():
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), str(path))
    if Path(path).exists() and not os.access(path, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))


def _give_access(file: Path, model: os.stat_result) -> None:
    own = file.stat()
    if (own.st_uid, own.st_gid) != (model.st_uid, model.st_gid):
        with suppress(OSError):  # a member may set the group, but only root the owner
            os.chown(file, -1, model.st_gid)
            os.chown(file, model.st_uid, -1)
    if own.st_mode != model.st_mode:
        file.chmod(stat.S_IMODE(model.st_mode))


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
