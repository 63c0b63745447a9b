"""Walks a module's exported graph, and drafts a Caffe layer or several for each operation."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node
from torch.fx.node import map_arg
from torch.fx.operator_schemas import get_signature_for_torch_op

from torchcaffe.errors import ConversionError
from torchcaffe.module import LayerModule

from ..trees import tree_leaves, tree_map_only
from . import arithmetic, norms, padding, pooling, recurrent, resizing  # noqa: F401
from .caffe_layers import add_layer
from .decomposing import decomposed
from .draft import Batch, Blob, Call, Draft, DraftLayer, Inexpressible
from .forks import Forks
from .idioms import shortened
from .learned import TWO_BLOBS
from .origins import Origin, inherit
from .reasons import UNKNOWN, known_reason, why_random
from .rules import RULES  # which the modules above fill
from .shaping import VIEWS

_FILLS = ("zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full")
_BLANKS = {"empty_like": "zeros_like", "new_empty": "new_zeros"}
# Caffe holds an input's whole numbers as floats, and these leave them whole.
_MOVES = (*VIEWS, "permute", "transpose", "t", "slice", "select", "flip", "cat", "clone", "alias")


class Translation:
    """After construction, `draft` holds the layers between `inputs` and `outputs`."""

    def __init__(
        self,
        model: nn.Module,
        program: ExportedProgram,
        caffe_layers: Sequence[LayerModule],
        origins: Sequence[Origin],
        forks: Forks,
        batch_axis: int = 0,
    ) -> None:
        self.draft, self._forks = Draft(forks.short_types), forks
        self.inputs: dict[str, Blob] = {}
        self._modules = dict(model.named_modules(remove_duplicate=False))
        self._caffe_layers, self._origins = caffe_layers, origins
        self._unmarked: list[tuple[nn.Module, DraftLayer]] = []  # since the last origin's tops
        self._values: dict[Node, Any] = {}
        self._refusals: list[str] = []
        self._decomposing: list[object] = []

        self._bind_inputs(program, batch_axis)
        results = self._results(program)
        needed = _ancestors([result for result in results if isinstance(result, Node)])
        for node in program.graph.nodes:
            if node in needed and node.op != "placeholder":
                self._values[node] = self._translate(node)
        if self._refusals:
            raise ConversionError(
                f"{type(model).__name__} has operations with no exact form for Caffe 1.0:\n  "
                + "\n  ".join(dict.fromkeys(self._refusals))
                + "\nReplace them, or convert the part of the model before them."
            )
        self.draft.scope = "constant"
        self.outputs = [self.draft.blob(self._values[n]) for n in results if isinstance(n, Node)]

    def is_time_first(self) -> bool:
        """Whether a recurrent layer steps along the input's axis 0, so that axis 1 is the batch."""
        first = next(iter(self.inputs.values()), Blob(()))
        sequences = self.draft.sequences
        return any(x.batch.axis == 0 and x.shape[:2] == first.shape[:2] for x in sequences)

    def _bind_inputs(self, program: ExportedProgram, batch_axis: int) -> None:
        constants = {**program.state_dict, **program.constants}
        placeholders = [node for node in program.graph.nodes if node.op == "placeholder"]
        for node, spec in zip(placeholders, program.graph_signature.input_specs, strict=True):
            value = node.meta.get("val")
            if spec.kind != InputKind.USER_INPUT:
                value = constants[spec.target or ""]
                value = value.detach().cpu() if isinstance(value, Tensor) else value
            elif isinstance(value, Tensor):
                batch = Batch(batch_axis if batch_axis < value.dim() else 0)
                if not self.inputs and value.dim():
                    self.draft.batch_size = value.shape[batch.axis]
                value = self.inputs[node.name] = Blob(tuple(value.shape), batch=batch)
            self._values[node] = value

    def _results(self, program: ExportedProgram) -> list[Any]:
        specs = program.graph_signature.output_specs
        for spec in specs:
            if spec.kind not in (OutputKind.USER_OUTPUT, OutputKind.USER_INPUT_MUTATION):
                self._refusals.append(f"{spec.target}: the forward pass changes this buffer")
        returned = tree_leaves(program.graph.output_node().args)
        pairs = zip(returned, specs, strict=True)
        return [value for value, spec in pairs if spec.kind == OutputKind.USER_OUTPUT]

    def _translate(self, node: Node) -> Any:
        net, first = self.draft, len(self.draft.layers)
        net.scope = self._scope(node)
        try:
            result = self._apply(node)
        except Inexpressible as reason:
            culprit = node.args[0] if node.target is operator.getitem else node
            assert isinstance(culprit, Node)
            self._refusals.append(
                f"{self._path(node) or '(top level)'}: {_name(culprit)}: {reason}"
            )
            return self._stand_in(node)
        added = net.layers[first:]
        if added and not any(layer.main for layer in added):
            added[-1].main = True
        self._unmarked += [(self._modules[self._path(node)], layer) for layer in added]
        return result

    def _stand_in(self, node: Node) -> Any:
        """For a refused operation's result, to go on and find all the others at fault."""
        inputs = tree_leaves([self._values.get(each) for each in node.all_input_nodes])
        is_constant = not any(isinstance(value, Blob) for value in inputs)

        def like(value: Tensor) -> Blob | Tensor:
            if is_constant and not _is_unsized(value):
                return torch.ones(value.shape, dtype=value.dtype)
            return Blob(tuple(value.shape))

        return tree_map_only(Tensor, like, node.meta.get("val"))

    def _apply(self, node: Node) -> Any:
        net, name = self.draft, _name(node)
        target: Any = node.target
        if node.op == "get_attr":  # a branch or a body, whose caller is refused
            return None
        if node.op != "call_function" or getattr(target, "namespace", "") == "higher_order":
            raise Inexpressible("Caffe has no control flow")
        args: Any = map_arg(node.args, self._values.__getitem__)
        kwargs: Any = map_arg(node.kwargs, self._values.__getitem__)
        if target is operator.getitem:
            if args[1] >= len(args[0]):
                raise Inexpressible("Caffe does not give its indices")
            return args[0][args[1]]
        if str(target) == "torchcaffe.tops.default":
            self._mark(self._origins[args[1]], args[0])
            return args[0]

        leaves = tree_leaves((args, kwargs))
        examples = [x for x in tree_leaves(node.meta.get("val")) if isinstance(x, Tensor)]
        function = RULES.get(str(target).partition(".")[2], RULES.get(name))
        if self._refusals and any(map(_is_unsized, leaves)):  # through one that is refused already
            if function or not examples or torch.export.default_decompositions().get(target):
                return self._stand_in(node)
            raise Inexpressible(known_reason(name) or UNKNOWN)
        if any(map(_is_unsized, examples)):
            raise Inexpressible(known_reason(name) or "its shape depends on values")
        net.expected = tuple(examples[0].shape) if examples else ()
        picks: list[Any] = [user.args[1] for user in node.users if user.target is operator.getitem]
        net.used = set(picks)
        if str(target) == "torchcaffe.layer.default":
            module = self._caffe_layers[args[2]]
            return add_layer(net, module, args[0], args[1], module in self._forks.kept)
        settings = _settings(target, args, kwargs)
        if reason := why_random(target, settings):
            raise Inexpressible(reason)
        blobs = [value for value in leaves if isinstance(value, Blob)]
        if not blobs:
            return target(*args, **tree_map_only(torch.device, lambda _: "cpu", kwargs))
        if name in _FILLS or name in _BLANKS:
            fill = getattr(torch.ops.aten, _BLANKS.get(name, name))
            constant = fill(torch.empty(args[0].shape), *args[1:], dtype=examples[0].dtype)
            if name.endswith("_like"):
                net.fills[constant] = args[0]
            return constant
        if function is None:
            return self._decompose(node, args, kwargs)

        if any(blob.size_varies for blob in blobs) and name not in ("clone", "alias"):
            raise Inexpressible("the size of its input depends on values")
        _require_floats(node, examples[0].dtype)
        call = Call(name, list(settings.values()))
        result = shortened(net, call) or function(net, *call.args)
        if isinstance(result, Blob) and result not in blobs:
            result.call = result.call or call
        if name == "clone":
            owner = self._modules.get(self._path(node))
            if isinstance(owner, nn.Dropout) and owner.p < 1:
                return net.add("Dropout", [result], dropout_param={"dropout_ratio": owner.p})
        return result

    def _decompose(self, node: Node, args: Any, kwargs: Any) -> Any:
        """An operator without a rule, through those that torch defines it by."""
        if reason := known_reason(_name(node)):
            raise Inexpressible(reason)
        found = None if node.target in self._decomposing else decomposed(node.target, args, kwargs)
        if found is None:
            raise Inexpressible(UNKNOWN)
        module, inputs = found
        for blob in (value for value in inputs if isinstance(value, Blob)):
            self.draft.assume_all_but_batch(blob)  # the definition may have read any size
        self._values.update(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
        end = module.graph.output_node()
        needed = _ancestors(end.all_input_nodes)
        self._decomposing.append(node.target)
        try:
            for inner in module.graph.nodes:
                if inner.op == "get_attr":
                    self._values[inner] = getattr(module, inner.target)
                elif inner in needed and inner.op != "placeholder":
                    self._values[inner] = self._apply(inner)
        except Inexpressible as inside:
            # Any other reason would be about torch's definition, which the user did not write.
            raise Inexpressible(TWO_BLOBS if str(inside) == TWO_BLOBS else UNKNOWN) from None
        finally:
            self._decomposing.pop()
        return map_arg(end.args[0], self._values.__getitem__)

    def _mark(self, origin: Origin, tops: Sequence[object]) -> None:
        inside = set(origin.module.modules())
        layers = [layer for module, layer in self._unmarked if module in inside]
        for layer in layers if _is_leaf(origin.module) else ():
            layer.wanted_name = origin.node.name
        inherit(origin, layers, tops)
        self._unmarked.clear()

    def _path(self, node: Node) -> str:
        paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
        return next((path for path in reversed(paths) if path in self._modules), "")

    def _scope(self, node: Node) -> str:
        """A leaf module's path; for a function that a module calls, that path and its name."""
        path = self._path(node)
        module = self._modules[path]
        if isinstance(module, LayerModule):
            return module.name or path
        if path and _is_leaf(module):
            return path
        return f"{path}.{_name(node).strip('_')}".lstrip(".")


def _is_leaf(module: nn.Module) -> bool:
    return all(name == "parametrizations" for name, _ in module.named_children())


def _name(node: Node) -> str:
    packet = getattr(node.target, "overloadpacket", node.target)
    return str(getattr(packet, "__name__", packet))


def _settings(target: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Every argument of the operator's schema, in order."""
    signatures = get_signature_for_torch_op(target)
    if not signatures:
        return {}
    parameters = list(signatures[0].parameters.values())
    rest = [kwargs.get(each.name, each.default) for each in parameters[len(args) :]]
    return {each.name: value for each, value in zip(parameters, (*args, *rest), strict=True)}


def _is_unsized(value: object) -> bool:
    """Whether it is a number that depends on the input's values, or has such a size."""
    numbers = value.shape if isinstance(value, Blob | Tensor) else [value]
    return any(isinstance(n, torch.SymInt | torch.SymFloat | torch.SymBool) for n in numbers)


def _require_floats(node: Node, result: torch.dtype) -> None:
    if not result.is_floating_point and _name(node) not in _MOVES:
        raise Inexpressible("Caffe computes with floats only")
    is_cast = _name(node) == "_to_copy" and result != node.all_input_nodes[0].meta["val"].dtype
    if is_cast and result.itemsize < 4:
        raise Inexpressible("Caffe cannot round to a lower precision")


def _ancestors(nodes: list[Node]) -> set[Node]:
    found, waiting = set(nodes), list(nodes)
    while waiting:
        fresh = set(waiting.pop().all_input_nodes) - found
        found |= fresh
        waiting += fresh
    return found
