"""Turns layer names into module names. Users store these in state_dicts: never change them."""

import re
from collections import Counter
from collections.abc import Sequence

from ..graph import Node

# Attributes of the module. Written out, so that keys do not depend on the version of torch.
RESERVED = frozenset(
    """
    T_destination add_module apply bfloat16 buffers call_super_init children compile cpu cuda
    double dump_patches eval extra_repr float forward get_buffer get_extra_state get_parameter
    get_submodule half input_names input_shapes ipu load_state_dict loss_weights modules mtia
    named_buffers named_children named_modules named_parameters output_names parameters
    register_backward_hook register_buffer register_forward_hook register_forward_pre_hook
    register_full_backward_hook register_full_backward_pre_hook register_load_state_dict_post_hook
    register_load_state_dict_pre_hook register_module register_parameter
    register_state_dict_post_hook register_state_dict_pre_hook requires_grad_ set_extra_state
    set_submodule share_memory state_dict to to_empty train training type xpu zero_grad
    """.split()  # noqa: SIM905
)


def module_keys(nodes: Sequence[Node]) -> dict[Node, str]:
    """A different key for each layer.

    Where several want one key, layers with parameters come first, then those whose name needed
    no change, then file order. The rest get _2, _3, ...
    """
    plain = {node: _spell(node.name) for node in nodes}
    wanted = set(plain.values())
    keys: dict[Node, str] = {}
    uses: Counter[str] = Counter()
    for node in sorted(nodes, key=lambda node: (not node.params, plain[node] != node.name)):
        key = stem = plain[node]
        uses[stem] += 1
        while uses[stem] > 1 and (key := f"{stem}_{uses[stem]}") in wanted:
            uses[stem] += 1
        keys[node] = key
    return keys


def _spell(name: str) -> str:
    # Torch forbids dots, and writes module names into generated code.
    key = re.sub(r"[^\w/+-]", "_", name)
    if not key or key.startswith("_"):
        key = f"layer{key}"
    return f"{key}_" if key in RESERVED else key
