"""Walks nested arguments and results as torch.export does. Torch has no public name for these."""

from torch.utils._pytree import tree_flatten_with_path, tree_leaves, tree_map_only

__all__ = ["tree_flatten_with_path", "tree_leaves", "tree_map_only"]
