"""Where a command's log goes, as glog's flags and variables say."""

import argparse
import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime
from pathlib import Path

from .. import log
from ..errors import warn


@contextmanager
def caffe_log(
    args: argparse.Namespace, program: str = "caffe", keep_copy: bool = True
) -> Iterator[None]:
    """Put `debug_info` in the log, and copy the log into `-log_dir` or `$GLOG_log_dir`."""
    debug_info, stderr = logging.getLogger("torchcaffe.debug_info"), log.to_stderr
    formatter = log.GlogFormatter() if args.log_prefix else logging.Formatter()
    routes: list[tuple[logging.Logger, logging.Handler]] = [(debug_info, stderr)]
    with ExitStack() as stack:
        stack.callback(setattr, stderr, "minloglevel", stderr.minloglevel)
        stack.callback(stderr.setFormatter, stderr.formatter)
        stderr.minloglevel = args.minloglevel
        stderr.setFormatter(formatter)
        folder = args.log_dir or os.environ.get("GLOG_log_dir")  # noqa: SIM112
        if folder and keep_copy and (copy := _open_copy(Path(folder), program, args.log_link)):
            copy.setFormatter(formatter)
            stack.callback(copy.close)
            routes += [(debug_info, copy), (log.logger, copy)]
        for logger, handler in routes:
            logger.addHandler(handler)
            stack.callback(logger.removeHandler, handler)
        yield


def _open_copy(folder: Path, program: str, link_folder: str | None) -> logging.Handler | None:
    path = folder / f"{program}.log.INFO.{datetime.now():%Y%m%d-%H%M%S}.{os.getpid()}"
    try:
        copy = logging.FileHandler(path, encoding="utf-8", errors="backslashreplace")
    except OSError as error:  # glog goes on too
        warn(f"{folder}: no copy of the log can be kept there ({error.strerror})")
        return None
    _link(folder / f"{program}.INFO", Path(path.name))
    if link_folder:
        _link(Path(link_folder, f"{program}.INFO"), path.absolute())
    return copy


def _link(link: Path, newest: Path) -> None:
    """Scripts give this link to parse_log. A plain file of that name is somebody's, and stays."""
    with suppress(OSError):  # not every file system has links
        if link.is_symlink():
            link.unlink()
        link.symlink_to(newest)
