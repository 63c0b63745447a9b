"""A one-layer net for a fork's layer, with the loop that judges it."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from torchcaffe.formats import StoredBlob, StoredLayer, StoredWeights

from .nets import FORCE, define, inputs, layer

rng = np.random.default_rng(0)


def normal(*shape, scale=1):
    return (rng.normal(size=shape) * scale).astype(np.float32).astype(np.float64)


def positive(*shape):
    return np.abs(normal(*shape)) + 0.5


def stored(**layers):
    """Weights, from each layer's arrays."""
    return StoredWeights(
        [
            StoredLayer(name, {i: StoredBlob(np.float32(blob)) for i, blob in enumerate(blobs)})
            for name, blobs in layers.items()
        ]
    )


@dataclass
class Case:
    kind: str
    settings: str
    bottoms: list
    loop: Callable  # from the bottoms, then the blobs, to the top or the tops
    blobs: list = field(default_factory=list)
    tops: str = "y"
    phase: str = "test"
    discrete: tuple = ()  # the bottoms that get no gradient
    true_gradient: bool = True
    opencv: bool = False  # whether OpenCV 4 has the same layer
    fork_options: tuple = ()
    forces_backward: bool = True

    @property
    def inputs(self):
        return {f"x{index}": values for index, values in enumerate(self.bottoms)}

    @property
    def text(self):
        shapes = {name: values.shape for name, values in self.inputs.items()}
        return inputs(**shapes) + layer(self.kind, " ".join(shapes), self.tops, self.settings)

    @property
    def weights(self):
        return stored(y=self.blobs) if self.blobs else None

    def build(self, driver, **options):
        options = {"phase": self.phase, "fork_options": self.fork_options, **options}
        return driver(define(FORCE * self.forces_backward, self.text), self.weights, **options)

    def expected(self):
        tops = self.loop(*self.bottoms, *self.blobs)
        return dict(zip(self.tops.split(), tops if " " in self.tops else [tops], strict=False))
