"""A definition resolved once, for both drivers."""

from .build import resolve
from .nodes import Graph, GraphBlob, GraphParam, Node
from .prune import prune
from .reading import DefinitionLike
from .state import Phase, State

__all__ = [
    "DefinitionLike",
    "Graph",
    "GraphBlob",
    "GraphParam",
    "Node",
    "Phase",
    "State",
    "prune",
    "resolve",
]
