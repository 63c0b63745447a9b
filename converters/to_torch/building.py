"""`to_torch`."""

import copy
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import count

import torch
from google.protobuf import text_format
from torch import Tensor, nn

from torchcaffe.core.collector import paused_collection
from torchcaffe.errors import ConversionError, UsageError
from torchcaffe.layers.forms import Branches, ForEach, Form
from torchcaffe.module import CaffeModule
from torchcaffe.module.keys import RESERVED
from torchcaffe.module.model import files_of, selection_of
from torchcaffe.module.stock import Origin, StockModule, Trace, stock_module
from torchcaffe.module.wiring import Statement, Wiring, identifier, numbered
from torchcaffe.runtime.net_module import program_of, source_of
from torchcaffe.runtime.unit import Unit

from .expressions import Writer, settings_of, shortened
from .forms import Formed, forms_of
from .sharing import share_weights

# Attributes of what fx, TorchScript and torch.export make of a module. They decide stored keys.
_RESERVED = RESERVED | frozenset(
    """
    add_submodule code code_with_constants copy define delete_all_unused_submodules
    delete_submodule get_debug_state graph graph_for inlined_graph meta original_name
    print_readable range_constraints recompile save save_to_buffer to_folder validate_inputs
    """.split()  # noqa: SIM905
)
_OPTIONS = ("outputs", "input_shapes", "phase", "level", "stages")


def to_torch(model: nn.Module) -> StockModule:
    """A copy of a model from `load`, made of `nn.Conv2d`, `nn.BatchNorm2d`, `nn.ReLU` and so on.

    It gives the same results, and follows PyTorch's rules: true derivatives, and statistics that
    `train()` updates. Tools that look for torch's types work on it, and so do fx and TorchScript.
    `converters.to_caffe` writes its weights under Caffe's names again.
    """
    if isinstance(model, StockModule):
        return copy.deepcopy(model)
    if not isinstance(model, CaffeModule):
        raise UsageError(f"to_torch takes a model from torchcaffe.load, not {type(model).__name__}")
    return stock_form(model)


@paused_collection()
def stock_form(model: CaffeModule, keeps_layers: bool = False) -> StockModule:
    """With `keeps_layers`, as for an export, what has no form stays, and ties may come apart."""
    like = next((x for x in (*model.parameters(), *model.buffers())), torch.empty(0))
    with torch.random.fork_rng(devices=[]):  # constructors draw weights
        formed = forms_of(model, keeps_layers)
    with suppress(*[ConversionError] * keeps_layers):
        share_weights(formed, source_of(model))
    builder = _Builder(model, shortens=like.dtype != torch.float64)
    builder.name_modules(formed)
    for item in formed:
        try:
            builder.add(item)
        except ConversionError as error:
            name = item.unit.name if item.unit else item.step.key
            raise ConversionError(f"{source_of(model)}: layer {name!r}: {error}") from None

    selection = selection_of(model)
    message = selection.definition.message
    options = {name: getattr(selection, name) for name in _OPTIONS}
    files = tuple(map(str, files_of(model)))
    text = text_format.MessageToString(message)
    origin = Origin(text, selection.source, options, files, builder.traces)
    plain = stock_module(_class_name(message.name), builder.wiring(), origin)
    plain.training = model.training
    vars(plain).update(
        input_names=list(model.input_names),
        input_shapes=dict(model.input_shapes),
        output_names=list(model.output_names),
        loss_weights=dict(model.loss_weights),
    )
    for module, name in builder.names.items():
        plain.add_module(name, module)
    for item in formed:
        for module in item.modules() if item.unit else ():
            _follow(module, (*item.sources, like)[0])
    return plain


def _follow(module: nn.Module, like: Tensor) -> None:
    """What a module made for itself goes where the model's own tensors are."""
    if any(x.device != like.device for x in module.buffers()):
        module.to(like.device)
    if not module.state_dict():
        module.to(like.dtype)


def _class_name(net: str) -> str:
    words = identifier(net, "Net").split("_")
    name = "".join(word[:1].upper() + word[1:] for word in words)
    return f"{name}Net" if name in ("F", "Tensor", "StockModule", "None", "True", "False") else name


class _Builder:
    def __init__(self, model: CaffeModule, shortens: bool) -> None:
        self._model, self._program = model, program_of(model)
        self._shortens, self._writer = shortens, Writer(shortens)
        self._numbers = count()
        self._values = {value: next(self._numbers) for value in self._program.inputs}
        self._blobs = dict(zip(self._values.values(), model.input_names, strict=True))
        self._statements: list[Statement] = []
        self.names: dict[nn.Module, str] = {}
        self.traces: dict[str, Trace] = {}

    def name_modules(self, formed: Sequence[Formed]) -> None:
        """A layer's name goes to its main module. Those with weights choose first."""
        wishes: dict[nn.Module, tuple[int, str]] = {}
        for item in formed:
            modules, holders = item.modules(), item.holders()
            stem = identifier(item.step.key, "layer")
            main = holders[0] if holders else modules[-1] if modules else None
            for module in modules:
                rank = (0 if holders else 2) + (stem != item.step.key)
                kind = re.sub(r"\dd$", "", type(module).__name__).lower()
                wishes.setdefault(module, (rank, stem) if module is main else (4, f"{stem}_{kind}"))
        taken, names = set[str](), {}
        for module, (_, stem) in sorted(wishes.items(), key=lambda wish: wish[1][0]):
            names[module] = numbered(f"{stem}_" if stem in _RESERVED else stem, taken.__contains__)
            taken.add(names[module])
        self.names = {module: names[module] for module in wishes}

    def add(self, item: Formed) -> None:
        step, unit = item.step, item.unit
        bottoms = [self._values[value] for value in step.bottoms]
        given = [
            self._state("_0.detach()", [value], step.key)[0] if index in step.stopped else value
            for index, value in enumerate(bottoms)
        ]
        tops = self._run(item.form, given, len(step.tops), step.key)
        if len(tops) != len(step.tops):
            raise ConversionError(f"its form gives {len(tops)} result(s), not {len(step.tops)}")
        self._values.update(zip(step.tops, tops, strict=True))
        names = unit.site.message.top if unit and unit.site.message else ()
        self._blobs |= {
            v: name
            for v, name in zip(tops, names, strict=False)
            if v not in bottoms or item.joined_to
        }
        if step.unit is None:
            self.traces[step.key] = Trace(
                unit.name if unit else item.form.name if isinstance(item.form, Unit) else step.key,
                tuple(bottoms),
                tuple(tops),
                {self.names[m]: self._described(m) if unit else None for m in item.modules()},
                tuple(self.names[module] for module in item.holders()),
                item.joined_to.step.key if item.joined_to else None,
                item.unheld,
            )

    def wiring(self) -> Wiring:
        outputs = tuple(self._values[value] for value in self._program.outputs)
        needed, kept = set(outputs), []
        for line in reversed(self._statements):
            # A module that nobody reads, as before a Silence, still updates its statistics.
            if needed.intersection(line.makes) or line.expression.startswith("self."):
                needed.update(line.reads)
                kept.append(line)
        keys = None if len(outputs) == 1 else tuple(self._model.output_names)
        inputs = tuple(self._values[value] for value in self._program.inputs)
        return Wiring(inputs, tuple(reversed(kept)), outputs, self._blobs, keys)

    def _run(self, form: Form, values: list[int], results: int, key: str) -> list[int]:
        if isinstance(form, nn.Module):
            arguments = ", ".join(f"_{index}" for index in range(len(values)))
            return self._state(f"self.{self.names[form]}({arguments})", values, key, results)
        if isinstance(form, ForEach):
            return [top for value in values for top in self._run(form.form, [value], 1, key)]
        if isinstance(form, Branches):
            return [top for branch in form.forms for top in self._run(branch, values, 1, key)]
        if callable(form):
            texts = self._writer.results(form, len(values))
            if len(texts) == 1 and results > 1:
                return self._state(texts[0], values, key, results)
            return [top for text in texts for top in self._state(text, values, key)]
        for index, part in enumerate(form, 1):
            values = self._run(part, values, results if index == len(form) else 1, key)
        return values

    def _state(self, expression: str, values: list[int], key: str, results: int = 1) -> list[int]:
        if re.fullmatch(r"_\d+", expression):
            return [values[int(expression[1:])]]
        makes = [next(self._numbers) for _ in range(results)]
        self._statements.append(Statement(expression, tuple(values), tuple(makes), key))
        return makes

    def _described(self, module: nn.Module) -> str | None:
        try:
            for name, value in settings_of(module).items():
                if self._shortens and isinstance(value, float):
                    setattr(module, name, shortened(value))
            return self._writer.constructor(module)
        except ConversionError:  # only source needs it
            return None
