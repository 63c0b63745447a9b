"""Workers, the way to the device, and PoseNet's labels."""

from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.support.nets import define
from tests.support.training import data_layer, datum, write_database
from torchcaffe import FormatError, Net
from torchcaffe.data.transform import Transformer
from torchcaffe.data.upload import Unfinished, Uploader
from torchcaffe.formats import schema, write_blob

RNG = np.random.default_rng(0)
PIXELS = RNG.integers(256, size=(6, 3, 80, 90), dtype=np.uint8)
MEAN = RNG.uniform(0, 255, PIXELS.shape[1:]).astype(np.float32)
IMAGES = {
    "planes": list(PIXELS),
    "interleaved": [image.transpose(1, 2, 0).copy().transpose(2, 0, 1) for image in PIXELS],
    "floats among bytes": [PIXELS[0], *(PIXELS[1:] / np.float32(-3))],
    "sizes": [image[:, index:] for index, image in enumerate(PIXELS)],
}
CROP = {"crop_size": 75, "mirror": True}


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    pytest.importorskip("plyvel")
    monkeypatch.chdir(tmp_path)
    write_blob("mean", MEAN[None])


@pytest.mark.parametrize(
    ("kind", "settings", "mirrors_mean"),
    [
        ("planes", {}, True),
        ("planes", {"mean_file": "mean", "scale": 0.017}, True),
        ("interleaved", {**CROP, "mean_file": "mean"}, True),
        ("interleaved", {"mirror": True, "mean_file": "mean"}, False),
        ("floats among bytes", {"crop_h": 70, "crop_w": 85, "mean_value": [1.5]}, True),
        ("sizes", {**CROP, "mean_value": [1, 2, 3], "scale": 0.3}, True),
    ],
)
def test_the_device_makes_what_the_host_does(kind, settings, mirrors_mean, device):
    transformer = Transformer(schema.text().TransformationParameter(**settings), training=True)
    transformer.mirrors_mean, images = mirrors_mean, IMAGES[kind]
    cuts, uploader = (
        transformer.draw(images, str, np.random.default_rng(1)),
        Uploader(torch.device(device)),
    )
    mean = (
        MEAN
        if "mean_file" in settings
        else np.float32(settings.get("mean_value", [0]))[:, None, None]
    )
    expected = []
    for image, (top, left), flip in zip(images, cuts.starts, cuts.flips, strict=True):
        window = np.s_[:, top : top + cuts.size[0], left : left + cuts.size[1]]
        taken, step = mean[window] if mean is MEAN else mean, -1 if flip else 1
        centred = image[window][..., ::step] - (taken[..., ::step] if mirrors_mean else taken)
        expected.append(centred * np.float32(settings.get("scale", 1)))
    top = transformer.for_device(images, cuts, uploader, workers=2)
    assert top.parts[0].dtype == (torch.float32 if "floats" in kind else torch.uint8)
    (batch,) = uploader.receive(uploader.send([top]))
    assert batch.is_contiguous()
    np.testing.assert_array_equal(batch.cpu(), expected)
    np.testing.assert_array_equal(transformer.on_host(images, cuts, workers=3), expected)


@pytest.mark.slow
def test_a_batch_is_made_on_the_nets_device():
    write_database("db", [datum(image) for image in PIXELS], "LEVELDB")
    text = data_layer("db", 4, "LEVELDB", 'crop_size: 7 mirror: true mean_file: "mean"')
    outputs = Net(define(text), device="meta").forward()
    assert [(top.shape, top.device.type) for top in outputs.values()] == [
        ((4, 3, 7, 7), "meta"),
        ((4,), "meta"),
    ]


def test_cuda_gets_pinned_bytes_on_a_side_stream_and_waits_for_them(monkeypatch):
    """With stand-ins that note the calls."""
    calls = []

    def noting(name, result=None):
        return lambda *_, **__: calls.append(name) or result

    @contextmanager
    def stream(chosen):
        calls.append("enter" if chosen is side else "enter another")
        yield
        calls.append("leave")

    side = SimpleNamespace(record_event=noting("record", "event"))
    monkeypatch.setattr(torch.cuda, "Stream", lambda *_, **__: side)
    monkeypatch.setattr(torch.cuda, "stream", stream)
    monkeypatch.setattr(
        torch.cuda, "current_stream", lambda _: SimpleNamespace(wait_event=noting("wait"))
    )
    part = SimpleNamespace(record_stream=noting("keep"))
    part.pin_memory, part.to = noting("pin", part), noting("copy", part)
    uploader = Uploader(torch.device("cuda", 0))
    uploader.receive(uploader.send([Unfinished([part], noting("finish"))]))
    assert calls == ["enter", "pin", "copy", "leave", "record", "wait", "keep", "finish"]


def test_workers_change_neither_order_nor_draws():
    cv2 = pytest.importorskip("cv2")
    files = [cv2.imencode(".bmp", image.transpose(1, 2, 0))[1].tobytes() for image in PIXELS]
    records = [schema.bvlc().Datum(data=f, encoded=True, label=i) for i, f in enumerate(files)]
    write_database("db", [record.SerializeToString() for record in records], "LEVELDB")

    def batches(workers):
        torch.manual_seed(0)
        text = data_layer("db", 4, "LEVELDB", "crop_size: 75 mirror: true")
        net = Net(
            define(text.replace("batch_size", f"threads: {workers} batch_size")), phase="train"
        )
        return [
            torch.cat(tops)
            for tops in zip(
                *([top.clone() for top in net.forward().values()] for _ in range(3)), strict=True
            )
        ]

    (alone, _), (together, labels) = batches(1), batches(4)
    assert torch.equal(alone, together)
    assert labels.tolist() == [*range(6)] * 2


def pose_net(labels, lengths=(3, 3), options=()):
    records = [
        schema.bvlc().Datum.FromString(datum(PIXELS[0, :, :2, :2], label)) for label in labels
    ]
    for index, (record, length) in enumerate(zip(records, lengths, strict=True)):
        record.float_data.extend([index + 0.5] * length)
    write_database("db", [record.SerializeToString() for record in records], "LEVELDB")
    return Net(define(data_layer("db", 2, "LEVELDB")), fork_options=options)


@pytest.mark.parametrize(
    ("labels", "options", "are_floats"),
    [
        ((0, 0), [], True),
        ((0, 4), [], False),
        ((0, 4), ["posenet_labels"], True),
        ((0, 0), ["bvlc_labels"], False),
    ],
)
def test_floats_beside_pixels_are_posenets_labels_unless_there_are_classes(
    labels, options, are_floats
):
    found = pose_net(labels, options=options).forward()["label"].tolist()
    assert found == ([[[[0.5]]] * 3, [[[1.5]]] * 3] if are_floats else list(labels))


def test_float_labels_have_one_length():
    with pytest.raises(FormatError, match="'00000001': it has 2 values in float_data"):
        pose_net((0, 0), (3, 2)).forward()


def test_a_late_class_among_float_labels_asks_for_a_choice():
    net = pose_net([0] * 201 + [1], [1] * 202)
    with pytest.raises(FormatError, match="'00000201'.*'posenet_labels' or 'bvlc_labels'"):
        for _ in range(101):
            net.forward()
