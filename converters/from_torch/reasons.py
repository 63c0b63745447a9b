"""Why an operator without a rule is refused."""

from collections.abc import Mapping
from typing import Any

import torch

from .learned import TWO_BLOBS

UNKNOWN = "Caffe has no such layer, and to_caffe knows no way to build it from others"

_READS_A_VALUE = "it reads a value into Python, on which a net's settings cannot depend"
_PACKED = "Caffe has no packed sequences; pass the padded tensor"
_BY_START = {
    "scaled_dot_product_attention": TWO_BLOBS,
    "baddbmm": TWO_BLOBS,
    "erf": "Caffe has no erf",
    "grid_sampler": "Caffe cannot sample at positions from a blob",
    "_native_batch_norm": "it is in training mode, and updates its running statistics",
    "item": _READS_A_VALUE,
    "_local_scalar_dense": _READS_A_VALUE,
    "_pack_padded_sequence": _PACKED,
    "_pad_packed_sequence": _PACKED,
}


def known_reason(name: str) -> str | None:
    return next((text for start, text in _BY_START.items() if name.startswith(start)), None)


def why_random(target: Any, settings: Mapping[str, Any]) -> str | None:
    """Torch's tag says only that an operator can be random, as an LSTM with dropout can."""
    if torch.Tag.nondeterministic_seeded not in getattr(target, "tags", ()):
        return None
    switches = [name for name in ("train", "training", "dropout", "dropout_p") if name in settings]
    if not switches:
        return "it is random"
    if any(settings[name] == 0 for name in switches):
        return None
    if "dropout_p" in switches:
        return "its dropout is on in eval mode; pass dropout_p=0 there"
    return "it is random in eval mode too; pass training=self.training"
