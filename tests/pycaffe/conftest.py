import numpy as np
import pytest

import torchcaffe

from ..support.nets import FORCE, conv, fc, inputs, layer, write

NETS = {
    "images": (inputs(x=(4, 3, 8, 8)), conv("x", "c"), fc("c", "y", 3), layer("TanH", "y", "prob")),
    "batches": (
        FORCE,
        inputs(x=(2, 3), z=(2, 4)),
        fc("x", "h", 4),
        layer("Eltwise", "h z", "sum"),
        fc("sum", "y"),
    ),
    "scalar": (
        inputs(x=(2, 3)),
        layer("EuclideanLoss", "x x", "", "loss_weight: 2", "first"),
        layer("EuclideanLoss", "x x", "loss"),
    ),
}


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """Small nets with their weights, and an image of each kind."""
    pil = pytest.importorskip("PIL.Image", reason="needs the pycaffe extra")
    folder, rng = tmp_path_factory.mktemp("pycaffe"), np.random.default_rng(0)
    for name, parts in NETS.items():
        net = torchcaffe.Net(write(folder, *parts, name=f"{name}.prototxt"))
        for blob in net.learnable_params:
            blob.data = rng.normal(0, 0.1, blob.shape)
        net.save(folder / f"{name}.caffemodel")
        net.save(folder / f"{name}.h5")
    image = pil.fromarray(rng.integers(0, 256, (12, 15, 4), np.uint8))
    for mode in ("RGBA", "RGB", "LA", "L", "P", "1"):
        image.convert(mode).save(folder / f"image-{mode}.png")
    image.convert("LA").crop((0, 0, 5, 3)).save(folder / "image-three-rows.png")
    image.convert("RGB").save(folder / "image-RGB.gif")
    image.convert("CMYK").save(folder / "image-CMYK.jpg", subsampling=0)
    pil.fromarray(rng.integers(0, 2**16, (4, 5), np.uint16)).save(folder / "image-16-bits.png")
    return folder
