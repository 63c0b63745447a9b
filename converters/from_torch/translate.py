"""Walks a module's exported graph, and drafts a Caffe layer or several for each operation."""

import operator
from collections.abc import Sequence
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
from . import arithmetic, learned, pooling, shaping  # noqa: F401  (they fill RULES)
from .caffe_layers import add_layer
from .draft import Blob, Draft, DraftLayer, Inexpressible
from .origins import Origin, inherit
from .rules import RULES

_ADVICE = {
    "upsample_": "stock Caffe cannot interpolate; use mode='nearest', or a ConvTranspose",
    "_upsample_": "stock Caffe cannot interpolate; use mode='nearest', or a ConvTranspose",
    "_native_batch_norm": "it needs running statistics",
    "native_dropout": "it is on in eval mode; pass training=self.training",
}


class Translation:
    """After construction, `draft` holds the layers between `inputs` and `outputs`."""

    def __init__(
        self,
        model: nn.Module,
        program: ExportedProgram,
        caffe_layers: Sequence[LayerModule],
        origins: Sequence[Origin],
    ) -> None:
        self.draft = Draft()
        self.inputs: dict[str, Blob] = {}
        self._modules = dict(model.named_modules(remove_duplicate=False))
        self._caffe_layers, self._origins = caffe_layers, origins
        self._unmarked: list[tuple[nn.Module, DraftLayer]] = []  # since the last origin's tops
        self._values: dict[Node, Any] = {}
        self._refusals: list[str] = []

        self._bind_inputs(program)
        results = self._results(program)
        needed = _ancestors([result for result in results if isinstance(result, Node)])
        for node in program.graph.nodes:
            if node in needed and node.op != "placeholder":
                self._values[node] = self._translate(node)
        if self._refusals:
            raise ConversionError(
                f"{type(model).__name__} has operations that Caffe 1.0 cannot express exactly:\n  "
                + "\n  ".join(dict.fromkeys(self._refusals))
                + "\nReplace them, or convert the part of the model before them."
            )
        self.draft.scope = "constant"
        self.outputs = [self.draft.blob(self._values[n]) for n in results if isinstance(n, Node)]

    def _bind_inputs(self, program: ExportedProgram) -> None:
        constants = {**program.state_dict, **program.constants}
        placeholders = [node for node in program.graph.nodes if node.op == "placeholder"]
        for node, spec in zip(placeholders, program.graph_signature.input_specs, strict=True):
            value = node.meta.get("val")
            if spec.kind != InputKind.USER_INPUT:
                value = constants[spec.target or ""]
                value = value.detach().cpu() if isinstance(value, Tensor) else value
            elif isinstance(value, Tensor):
                value = self.inputs[node.name] = Blob(tuple(value.shape))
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
        example = node.meta.get("val")
        examples = [value for value in tree_leaves(example) if isinstance(value, Tensor)]
        net.expected = tuple(examples[0].shape) if examples else ()
        net.scope = self._scope(node)
        try:
            result = self._apply(node, examples)
        except Inexpressible as reason:
            culprit = node.args[0] if node.target is operator.getitem else node
            assert isinstance(culprit, Node)
            self._refusals.append(
                f"{self._path(node) or '(top level)'}: {_name(culprit)}: {reason}"
            )
            # Go on with a stand-in, to find all the others.
            return tree_map_only(Tensor, lambda value: Blob(tuple(value.shape)), example)
        added = net.layers[first:]
        if added and not any(layer.main for layer in added):
            added[-1].main = True
        self._unmarked += [(self._modules[self._path(node)], layer) for layer in added]
        return result

    def _apply(self, node: Node, examples: list[Tensor]) -> Any:
        target: Any = node.target
        if node.op != "call_function" or getattr(target, "namespace", "") == "higher_order":
            raise Inexpressible("Caffe has no control flow")
        args: Any = map_arg(node.args, self._values.__getitem__)
        kwargs: Any = map_arg(node.kwargs, self._values.__getitem__)
        if target is operator.getitem:
            if args[1] >= len(args[0]):
                raise Inexpressible("Caffe does not give its indices")
            return args[0][args[1]]
        if not all(isinstance(size, int) for value in examples for size in value.shape):
            raise Inexpressible("its shape depends on values")
        if str(target) == "torchcaffe.layer.default":
            return add_layer(self.draft, self._caffe_layers[args[2]], args[0], args[1])
        if str(target) == "torchcaffe.tops.default":
            self._mark(self._origins[args[1]], args[0])
            return args[0]
        if torch.Tag.nondeterministic_seeded in getattr(target, "tags", ()):
            raise Inexpressible(_advice(_name(node), "it is random"))
        if not any(
            isinstance(value, Blob | torch.SymInt | torch.SymFloat)
            for value in tree_leaves((args, kwargs))
        ):
            return target(*args, **tree_map_only(torch.device, lambda _: "cpu", kwargs))

        name = _name(node)
        if name in ("zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"):
            constant = target(torch.empty(args[0].shape), *args[1:], dtype=examples[0].dtype)
            if name.endswith("_like"):
                self.draft.fills[constant] = args[0]
            return constant
        function = RULES.get(str(target).partition(".")[2], RULES.get(name))
        if function is None:
            raise Inexpressible(_advice(name, "no stock layers compute it"))
        if not examples[0].is_floating_point() and name not in (
            "view",
            "_unsafe_view",
            "unsqueeze",
        ):
            raise Inexpressible("Caffe computes with floats only")
        if (
            name == "_to_copy"
            and examples[0].dtype.itemsize < node.all_input_nodes[0].meta["val"].itemsize
        ):
            raise Inexpressible("Caffe cannot round to a lower precision")
        if any(isinstance(value, torch.SymInt | torch.SymFloat) for value in tree_leaves(args)):
            raise Inexpressible("one of its settings depends on the input's values")
        (signature,) = get_signature_for_torch_op(target) or []
        rest = list(signature.parameters.values())[len(args) :]
        result = function(self.draft, *args, *(kwargs.get(a.name, a.default) for a in rest))
        module = self._modules.get(self._path(node))
        if name == "clone" and isinstance(module, nn.Dropout) and module.p < 1:
            return self.draft.add("Dropout", [result], dropout_param={"dropout_ratio": module.p})
        return result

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


def _advice(name: str, default: str) -> str:
    return next((text for start, text in _ADVICE.items() if name.startswith(start)), default)


def _ancestors(nodes: list[Node]) -> set[Node]:
    found, waiting = set(nodes), list(nodes)
    while waiting:
        fresh = set(waiting.pop().all_input_nodes) - found
        found |= fresh
        waiting += fresh
    return found
