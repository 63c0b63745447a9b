"""FlowNet's changes of colour. The fork runs each on a whole batch, if any item asks for it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .coefficients import CHROMATIC, EIGEN, unpacked

_SMALL = 1e-2
Coefficients = dict[str, Tensor]


def recoloured(
    x: Tensor, whole: Tensor, blob: Tensor, eigenvectors: Sequence[float], most: float
) -> Tensor:
    """`x` is the crop of `whole`, and `most` is white."""
    c, neutral = unpacked(blob, snap=True), unpacked(torch.zeros_like(blob))

    def asks_for(names: Sequence[str]) -> Tensor:
        return torch.stack([c[name] != neutral[name] for name in names]).any()

    if eigenvectors:
        basis = x.new_tensor(eigenvectors).view(3, 3)
        x = _along_eigenvectors(x, whole, c, basis).clamp(0, most).where(asks_for(EIGEN), x)
    x = _chromatic(x, c).clamp(0, most).where(asks_for(CHROMATIC), x)
    # Fog and blur are drawn, and do no more than this clamp.
    has_fog = (c["fog_amount"] != 0) & (c["fog_size"] != 0)
    others = torch.stack([c["motion_blur_size"], c["shadow_strength"], c["noise"]])
    x = (x - _shadow(x, c)[:, None]).clamp(0, most).where(has_fog.any() | (others > 0).any(), x)
    return torch.addcmul(x, torch.randn_like(x), c["noise"].clamp(min=0)[:, None])


def _chromatic(x: Tensor, c: Coefficients) -> Tensor:
    tinted = x * torch.stack([c[f"color{index}"] for index in range(3)], 1)
    as_bright = x.sum(1, keepdim=True) / (tinted.sum(1, keepdim=True) + 0.01)
    x = (tinted * as_bright).clamp(0, 1) ** c["gamma"][:, None] + c["brightness"][:, None]
    return 0.5 + (x - 0.5) * c["contrast"][:, None]


def _shadow(x: Tensor, c: Coefficients) -> Tensor:
    rows, columns = (torch.arange(size, device=x.device) - size // 2 for size in x.shape[2:])
    along = columns * c["shadow_angle"].cos() + rows[:, None] * c["shadow_angle"].sin()
    return (along > c["shadow_distance"]) * c["shadow_strength"]


def _along_eigenvectors(x: Tensor, whole: Tensor, c: Coefficients, basis: Tensor) -> Tensor:
    """The first is the light, and the other two are the colour. Each is taken over its range."""

    def turned(matrix: Tensor, pictures: Tensor) -> Tensor:
        return torch.einsum("ec,nchw->nehw", matrix, pictures)

    def bent(value: Tensor, stem: str) -> Tensor:
        value = (value.abs() ** c[f"pow_{stem}"]).copysign(value)
        return (value + c[f"add_{stem}"]) * c[f"mult_{stem}"]

    mean = whole.mean((0, 2, 3), keepdim=True)
    ranges = turned(basis, whole).abs().amax((0, 2, 3))[:, None, None]
    varies, longest = ranges > _SMALL, ranges.square().sum().sqrt()
    units = ranges.where(varies, 1)
    parts = turned(basis, x - mean) / units
    changed = torch.stack([bent(parts[:, index], f"nomean{index}") for index in range(3)], 1)
    light, u, v = (changed.where(varies, parts) + turned(basis, mean) / units).unbind(1)
    light = bent(light, "withmean0").where(varies[0], light)

    saturation = torch.hypot(u, v)
    wanted = (saturation ** c["pow_withmean1"] + c["add_withmean1"]).clamp(min=0)
    gain = (wanted * c["mult_withmean1"] / saturation).where(saturation > _SMALL, 1)
    cos, sin = c["col_angle"].cos(), c["col_angle"].sin()
    parts = torch.stack([light, cos * u - sin * v, sin * u + cos * v], 1) * units

    length = parts.square().sum(1).sqrt() / longest
    wanted = (length ** c["lmult_pow"] + c["lmult_add"]).clamp(min=0) * c["lmult_mult"] * longest
    parts = parts * torch.stack([torch.ones_like(gain), gain, gain], 1)
    length = parts.square().sum(1, keepdim=True).sqrt()
    stretched = torch.minimum(parts * (wanted[:, None] / length), ranges)
    return turned(basis.T, stretched.where((length > _SMALL) & (longest > _SMALL), parts))
