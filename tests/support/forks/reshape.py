"""Reshape in place."""

from ..fork_case import Case, normal
from ..nets import inputs, layer


class _InPlace(Case):
    @property
    def text(self):
        source = inputs(x0=self.bottoms[0].shape) + layer("Power", "x0", "y", name="copy")
        return source + layer(self.kind, "y", "y", self.settings)


CASES = {
    "reshape_in_place": _InPlace(
        "Reshape",
        "reshape_param { shape { dim: [0, -1] } }",
        [normal(2, 3, 2)],
        lambda x: x.reshape(len(x), -1),
    ),
}
