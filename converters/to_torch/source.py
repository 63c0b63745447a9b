"""`to_source`: a model as a Python file that needs only torch, and its weights."""

import sys
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from uuid import uuid4

import torch
from torch import nn

from torchcaffe.errors import ConversionError, UsageError
from torchcaffe.formats.files import FilePath, refuse_overwriting, replacing
from torchcaffe.module import CaffeModule
from torchcaffe.module.stock import StockModule, origin_of, wiring_of
from torchcaffe.module.wiring import WIDTH, formatted, numbered, quote, substituted

from ..check import Check
from ..destinations import keep_trained
from ..running import working_copy
from .borrowing import Borrowed, names_in
from .building import to_torch
from .checking import check_source
from .convention import convention_of
from .expressions import Writer, is_torchs


def to_source(model: nn.Module, output: FilePath, *, verify: bool = True) -> Check | None:
    """Write a model from `load` or `to_torch` as one `nn.Module` class that needs only torch.

    Its state_dict goes beside `output`, with the extension .pt.
    """
    path, weights = Path(output), Path(output).with_suffix(".pt")
    if path.suffix.lower() != ".py":
        raise UsageError(f"{output}: name the file .py; its weights go beside it, as .pt")
    if not isinstance(model, CaffeModule | StockModule):
        raise UsageError(
            f"to_source takes a model from load or to_torch, not {type(model).__name__}"
        )
    plain = working_copy(model if isinstance(model, StockModule) else to_torch(model))
    for file in (path, weights):
        refuse_overwriting(file, [origin_of(plain).source, *origin_of(plain).files])
    if weights.exists() and not path.exists():
        raise UsageError(
            f"{weights}: the weights of {path.name} would replace this file; move it, or choose "
            "another name"
        )
    keep_trained(weights, plain.state_dict().items())
    text, name = source_text(plain, path.stem)
    with replacing(path) as new_source, replacing(weights) as new_weights:
        new_source.write_text(text, encoding="utf-8")
        with new_weights.open("wb") as stream:
            torch.save(plain.state_dict(), stream)
        if not verify:
            return None
        with _imported(new_source, name, path) as written:
            written.load_state_dict(torch.load(new_weights, weights_only=True))
            # In eval mode, PyTorch's rules differ from those of a net for training.
            loaded = model if isinstance(model, CaffeModule) and not model.training else None
            return check_source(written.eval(), plain, loaded, path)


def source_text(plain: StockModule, stem: str) -> tuple[str, str]:
    """The file, and the name of its last class."""
    borrowed, writer, lines, refusals = Borrowed(), Writer(shortens=True), [], []
    for key, child in plain.named_children():
        try:
            lines += formatted(f"self.{key} = ", substituted(writer.constructor(child), []), 8)
            for kind in map(type, child.modules()):
                if not is_torchs(kind):
                    borrowed.add(kind.__name__, kind)
        except ConversionError as error:
            refusals.append(f"layer {key!r} ({type(child).__name__}): {error}")
    if refusals:
        raise ConversionError(
            f"{origin_of(plain).source}: this net cannot be written as source:\n  "
            + "\n  ".join(refusals)
            + "\nStop before those layers with outputs=[...] or --blob."
        )
    name = numbered(type(plain).__name__, borrowed.names.__contains__)
    net = [
        f"class {name}(nn.Module):",
        *_docstring(plain),
        "",
        "    def __init__(self) -> None:",
        "        super().__init__()",
        *lines,
        *_ties(plain),
        "",
        *wiring_of(plain).method(),
    ]
    body = "\n\n\n".join([*borrowed.definitions, "\n".join(net)])
    return f"{_header(name, stem, borrowed, body)}\n\n\n{body}\n", name


def _ties(plain: StockModule) -> Iterator[str]:
    owners: dict[int, str] = {}
    for key, parameter in plain.named_parameters(remove_duplicate=False):
        if (owner := owners.setdefault(id(parameter), key)) != key:
            yield f"        self.{key} = self.{owner}"


def _docstring(plain: StockModule) -> list[str]:
    lines = ['    """Converted from Caffe.']
    for paragraph in convention_of(plain):
        lines += ["", *(f"    {_escaped(line)}" for line in textwrap.wrap(paragraph, WIDTH - 4))]
    return [*lines, '    """']


def _escaped(text: str) -> str:
    """Names from a file stay inside the docstring."""
    return text.encode("unicode_escape").decode().replace('"""', r"\"\"\"")


def _header(name: str, stem: str, borrowed: Borrowed, body: str) -> str:
    used = set(names_in(body))
    torchs = [line for line in borrowed.imports if line.split()[1].startswith("torch")]
    torchs += ["import torch"] * ("torch" in used)
    torchs += ["import torch.nn.functional as F"] * ("F" in used)
    groups = [
        sorted(group, key=lambda line: (line.startswith("from"), line))
        for group in (borrowed.imports - set(torchs), [*torchs, "from torch import Tensor, nn"])
    ]
    usage = [
        f'"""{name}, in plain PyTorch.',
        "",
        f"model = {name}().eval()",
        _escaped(f"model.load_state_dict(torch.load({quote(stem + '.pt')}))"),
        '"""',
    ]
    return "\n\n".join("\n".join(lines) for lines in (usage, *groups) if lines)


@contextmanager
def _imported(file: Path, name: str, shown: Path) -> Iterator[nn.Module]:
    """An instance of the written class."""
    key = f"written_{uuid4().hex}"
    module = sys.modules[key] = ModuleType(key)
    try:
        exec(compile(file.read_bytes(), shown, "exec"), vars(module))
        with torch.random.fork_rng(devices=[]):
            model = getattr(module, name)()
        yield model
    except (RuntimeError, TypeError, NameError) as error:
        raise ConversionError(f"{shown} was not written, as it does not run: {error}") from error
    finally:
        del sys.modules[key]
