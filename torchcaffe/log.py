"""Caffe's log: lines on stderr in glog's format, which Caffe's log parsers read."""

import logging
import os
import sys
from contextlib import suppress
from datetime import datetime

logger = logging.getLogger("torchcaffe.log")


class GlogFormatter(logging.Formatter):
    """`I1225 10:12:28.570339 25706 solver.py:272] message`. Scripts count these four fields."""

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created).strftime("%m%d %H:%M:%S.%f")
        place = f"{record.filename}:{record.lineno}"
        return f"{record.levelname[0]}{time} {record.process:5d} {place}] {record.getMessage()}"


class _StderrHandler(logging.Handler):
    """Looks stderr up for each line, as notebooks and progress bars replace it."""

    minloglevel: int | None = None  # a command's flag, which overrides the variable

    def emit(self, record: logging.LogRecord) -> None:
        silenced = os.environ.get("GLOG_minloglevel", "0") not in ("", "0")  # noqa: SIM112
        if not (silenced if self.minloglevel is None else self.minloglevel > 0):
            # A closed terminal or a dead `tee` must not cost the last snapshot.
            with suppress(OSError):
                print(self.format(record), file=sys.stderr, flush=True)


to_stderr = _StderrHandler()
to_stderr.setFormatter(GlogFormatter())
logger.addHandler(to_stderr)
logger.setLevel(logging.INFO)
logger.propagate = False
