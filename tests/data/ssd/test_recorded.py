"""AnnotatedData against what the SSD fork gave."""

import numpy as np
import pytest

from tests.support.annotated import RECORDED, tops, under, unpack_case
from tests.support.reference import skip_unless_full
from tests.support.training import write_database
from torchcaffe import Net
from torchcaffe.formats import parse_definition

pytest.importorskip("cv2")


def names(family):
    return sorted(f"{family}/{file.stem}" for file in (RECORDED / family).glob("*.npz"))


def opened(name):
    case, records = unpack_case(name)
    write_database("db", [records[key] for key in sorted(records)], "LEVELDB")
    text = (RECORDED / f"{name}.prototxt").read_text().replace("LMDB", "LEVELDB")
    return case, Net(parse_definition(text), phase="test" if case["phase"] else "train")


@pytest.mark.parametrize("name", names("data"))
def test_batches_are_the_forks(name):
    case, net = opened(name)
    for step in range(case["steps"]):
        outputs = net.forward()
        for blob, expected in under(case, f"step/{step}/data/").items():
            slack = case.get("pixel_atol", 0) if blob == "image" else 0
            assert outputs[blob].shape == expected.shape
            np.testing.assert_allclose(outputs[blob], expected, rtol=1e-4, atol=1e-5 + slack)


def statistics(image, rows):
    values = {
        "boxes": len(rows),
        "blank": (np.abs(image).max(2) < 4.5).mean(),
        "rough": np.abs(np.diff(image, axis=1)).mean(),
        **{f"mean{channel}": image[..., channel].mean() for channel in range(3)},
    }
    for _, label, _, left, top, right, bottom, _ in rows:
        x, y, width, height = (left + right) / 2, (top + bottom) / 2, right - left, bottom - top
        pixel = image[int(y * image.shape[0]), int(x * image.shape[1])]
        box = {"x": x, "y": y, "width": width, "height": height, "aspect": width / height}
        box |= {f"pixel{channel}": value for channel, value in enumerate(pixel)}
        values |= {f"{label:.0f}/{key}": value for key, value in box.items()}
    return values


@pytest.mark.slow
@pytest.mark.parametrize("name", names("random"))
def test_draws_are_distributed_as_the_forks(name):
    skip_unless_full(name, "random/ssd300", "random/expand", "random/samplers")
    (case, net), samples = opened(name), []
    for _ in range(case["batches"]):
        images, rows = tops(net)
        samples += [statistics(image, rows[rows[:, 0] == i]) for i, image in enumerate(images)]
    for statistic, table in under(case, "stat/").items():
        values = np.array([sample.get(statistic, np.inf) for sample in samples])
        for cut, _, least, most in table:
            assert least <= (values <= cut).mean() <= most, (statistic, cut)
