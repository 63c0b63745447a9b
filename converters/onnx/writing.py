"""From a stock copy to an ONNX file."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from torchcaffe.core.names import claim_name
from torchcaffe.errors import ConversionError

from ..free_sizes import FreeSizes
from ..running import named_results
from ..subject import Subject
from .folding import fold
from .graph import Graph, Slot, needed
from .saving import as_model, halve_weights, stored_bytes
from .sessions import Session
from .tracing import Tracer
from .values import Value

_MAX_BYTES = 2**31 - 2**24


class Draft:
    """The whole graph, in memory."""

    def __init__(
        self, stock: nn.Module, subject: Subject, sizes: FreeSizes, opset: int, drops_inputs: bool
    ) -> None:
        self._subject, self._graph = subject, Graph(opset)
        graph, examples = self._graph, subject.draw(sizes.traced)
        for name, x in examples.items():
            dims = [sizes.names.get((name, axis), size) for axis, size in enumerate(x.shape)]
            graph.inputs[name] = Slot(x.dtype, tuple(dims), blob=name)
        results = named_results(subject.model, Tracer(graph, examples, subject.source).run(stock))
        # ONNX names a value once, so an output that is also an input cannot keep its name.
        self._outputs, taken = dict[str, Slot](), {*graph.inputs, *results}
        for name, y in results.items():
            key = claim_name(f"{name}_out", taken) if name in graph.inputs else name
            self._outputs[key] = y.slot if isinstance(y, Value) else graph.constant(y)
        ends = [*self._outputs.values(), *graph.probes.values()]
        graph.nodes = fold(needed(graph.nodes, ends), ends)
        if drops_inputs:
            read = {*ends, *(slot for node in graph.nodes for slot in node.reads())}
            graph.inputs = {name: slot for name, slot in graph.inputs.items() if slot in read}

    def save(self, path: Path, float16: bool) -> None:
        if float16:
            halve_weights(self._graph)
        path.write_bytes(self._content(self._outputs))

    def runner(self, saved: Path | None = None) -> Callable[[dict[str, Tensor]], dict[str, Any]]:
        """It gives the outputs, and then the probes."""
        if saved and not self._graph.probes:
            return Session(str(saved)).run
        return Session(self._content(self._outputs | self._graph.probes)).run

    def _content(self, outputs: dict[str, Slot]) -> bytes:
        if stored_bytes(self._graph.nodes) > _MAX_BYTES:
            raise ConversionError(f"{self._subject.source}: an ONNX file holds 2 GB; write a .pt2")
        return as_model(self._graph, outputs, self._subject.title).SerializeToString()
