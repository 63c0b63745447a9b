"""A solver file: reading it, and finding its nets."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from google.protobuf import text_format

from ..errors import DefinitionError, FormatError, UnsupportedError, did_you_mean, quoted
from ..formats import Definition, parse_definition, read_definition
from ..formats.files import (
    FilePath,
    read_prototxt,
    require_file,
)
from ..formats.prototxt import is_solver, parse_solver
from ..formats.schema import Message
from ..graph.state import TEST, TRAIN
from .detection import check_ap_version

SolverLike = FilePath | Message

EVAL_TYPES = ("classification", "detection")


@dataclass(frozen=True)
class NetChoice:
    definition: Definition
    state: Message  # the solver's default phase, then the net's state, then the solver's

    @property
    def options(self) -> dict[str, Any]:
        return {"phase": self.state.phase, "level": self.state.level, "stages": self.state.stage}


class SolverFile:
    """A SolverParameter as `param`, and where it came from as `source`."""

    def __init__(self, solver: SolverLike) -> None:
        if hasattr(solver, "DESCRIPTOR"):
            self.source, self._stem = "the solver", Path("solver")
            text = text_format.MessageToString(solver)  # type: ignore[arg-type]
        else:
            self.source, self._stem = str(solver), Path(solver).with_suffix("")
            text = read_prototxt(solver)
        try:
            self.param = parse_solver(text, self.source)
        except UnsupportedError:
            if is_solver(text):
                raise
            raise FormatError(
                f"{self.source}: this is not a solver; a net's prototxt goes in a solver's `net`"
            ) from None
        with self.named_in_errors():
            self._check_evaluation()

    def _check_evaluation(self) -> None:
        """The forks find a mistake here only when they first test."""
        if (kind := self.param.eval_type) not in EVAL_TYPES:
            hint = did_you_mean(kind, EVAL_TYPES)
            raise UnsupportedError(f"eval_type is {kind!r}{hint}, not one of {quoted(EVAL_TYPES)}")
        if kind == "detection":
            check_ap_version(self.param.ap_version)

    @contextmanager
    def named_in_errors(self) -> Iterator[None]:
        try:
            yield
        except DefinitionError as error:
            raise type(error)(f"{self.source}: {error}") from None

    def snapshot_prefix(self) -> str:
        """By default the file's path without its extension. A folder gets the file's stem."""
        if not self.param.HasField("snapshot_prefix"):
            return str(self._stem)
        prefix = self.param.snapshot_prefix
        return str(Path(prefix) / self._stem.name) if prefix and Path(prefix).is_dir() else prefix

    def nets(self) -> tuple[NetChoice, list[NetChoice]]:
        """The training net, and a test net for each `test_iter`."""
        param = self.param
        with self.named_in_errors():
            field = self._check_nets()
        training = self._definition(field, getattr(param, field))
        tests = [
            self._definition(name, net)
            for name in ("test_net_param", "test_net")
            for net in getattr(param, name)
        ]
        tests += [training] * (len(param.test_iter) - len(tests))
        states = list(param.test_state) or [type(param.train_state)()] * len(tests)
        return _choose(training, TRAIN, param.train_state), [
            _choose(net, TEST, state) for net, state in zip(tests, states, strict=True)
        ]

    def _check_nets(self) -> str:
        """Return the field that gives the training net."""
        param = self.param
        fields = [*filter(param.HasField, ("net", "net_param", "train_net", "train_net_param"))]
        if len(fields) != 1:
            raise DefinitionError(
                "give exactly one of net, net_param, train_net and train_net_param"
            )
        spare = len(param.test_iter) - len(param.test_net) - len(param.test_net_param)
        if spare < 0 or (spare and fields[0].startswith("train")):
            raise DefinitionError("give one test_iter for each test net")
        if len(param.test_state) not in (0, len(param.test_iter)):
            raise DefinitionError("give one test_state for each test_iter, or none")
        if param.test_iter and param.test_interval < 1:
            raise DefinitionError("test nets need a test_interval above 0")
        if param.average_loss < 1:
            raise DefinitionError("average_loss must be 1 or more")
        return fields[0]

    def _definition(self, field: str, net: str | Message) -> Definition:
        if not isinstance(net, str):
            return parse_definition(text_format.MessageToString(net), f"{self.source}[{field}]")
        require_file(net, f"the {field} of {self.source}")
        return read_definition(net)


def _choose(definition: Definition, phase: int, override: Message) -> NetChoice:
    state = type(override)(phase=phase)
    for given in (definition.message.state, override):
        state.MergeFromString(given.SerializeToString())
    return NetChoice(definition, state)
