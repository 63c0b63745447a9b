"""The part of a definition that a module runs."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from ..core.names import claim_name
from ..core.options import listed
from ..formats import Definition
from ..formats.schema import Message
from ..graph import DefinitionLike, Graph, Node, Phase, prune, resolve
from ..graph.build import LayerMaker, StoredShapes
from ..graph.heads import Heads, resize
from ..graph.nodes import AUTOMATIC
from ..graph.reading import definition_of
from ..layers import Layer
from ..layers.stock.python import python_layer
from .keys import module_keys


@dataclass(frozen=True)
class Selection:
    """A definition, and the options of `load` that choose from it. A module keeps its own."""

    definition: Definition
    outputs: list[str] | None
    input_shapes: Mapping[str, Sequence[int]]
    phase: Phase
    level: int
    stages: list[str]
    allow_python: bool = False
    make_layer: LayerMaker | None = None
    heads: Heads = field(default_factory=dict)  # the definition has their new sizes

    @classmethod
    def of(
        cls,
        prototxt: DefinitionLike,
        outputs: str | Sequence[str] | None = None,
        input_shapes: Mapping[str, Sequence[int]] | None = None,
        phase: Phase = "test",
        level: int = 0,
        stages: Iterable[str] | None = None,
        allow_python: bool = False,
        num_outputs: Mapping[str, int] | None = None,
    ) -> "Selection":
        definition = copy.deepcopy(definition_of(prototxt))
        heads = {} if num_outputs is None else resize(definition, num_outputs)
        names = None if outputs is None else listed(outputs)
        shapes, stages = dict(input_shapes or {}), listed(stages or ())
        return cls(definition, names, shapes, phase, level, stages, allow_python, heads=heads)

    @property
    def source(self) -> str:
        return self.definition.source

    def resolve(self, stored_shapes: StoredShapes | None = None) -> tuple[Graph, dict[Node, str]]:
        """The graph, not yet checked, and the name of each layer's submodule."""
        graph = resolve(
            self.definition,
            phase=self.phase,
            level=self.level,
            stages=self.stages,
            input_shapes=self.input_shapes,
            stored_shapes=stored_shapes,
            make_layer=self.layer_for,
        )
        # Named before pruning, so that `outputs` does not change the keys.
        keys = module_keys([node for node in graph.nodes if not (node.inserted or node.is_input)])
        if self.outputs is None:
            return _with_unnamed_losses(graph), keys
        return prune(graph, self.outputs), keys

    def layer_for(self, spec: Message) -> Layer | None:
        made = self.make_layer(spec) if self.make_layer else None
        if made is None and self.allow_python:
            return python_layer(spec, True, self.input_shapes)
        return made


def _with_unnamed_losses(graph: Graph) -> Graph:
    """A loss without a top is no output in Caffe. Here it is one, under its layer's name."""
    outputs, taken = list(graph.outputs), {blob.name for blob in graph.blobs}
    for node in graph.nodes:
        if node.tops and node.tops[0].name == AUTOMATIC and not node.message.top:
            node.tops[0].name = claim_name(node.name, taken)
            outputs.append(node.tops[0])
    return replace(graph, outputs=outputs)
