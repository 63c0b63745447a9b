"""A definition resolved once, for both drivers."""

from .build import DefinitionLike, resolve
from .nodes import Graph, GraphBlob, GraphParam, Node
from .prune import prune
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
