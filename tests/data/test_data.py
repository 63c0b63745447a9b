"""The data layers."""

import gc
import os
import pickle
import re
import sys
import threading
from collections import Counter
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch

import torchcaffe
from tests.support.nets import define, inputs, layer, write
from tests.support.reference import needs_caffe
from tests.support.training import (
    ask_caffe,
    data_layer,
    datum,
    hdf5_layer,
    write_database,
    write_hdf5,
)
from torchcaffe import CaffeError, CaffeWarning, FormatError, Net, ShapeError, UsageError
from torchcaffe.data import DatumDataset
from torchcaffe.data.images import read_image
from torchcaffe.data.shuffling import shuffled
from torchcaffe.formats import schema, write_blob

PIXELS = np.random.default_rng(0).integers(256, size=(7, 3, 9, 11), dtype=np.uint8)
RECORDS = [datum(image, label) for label, image in enumerate(PIXELS)]
MEAN = np.random.default_rng(1).uniform(0, 255, (1, 3, 9, 11)).astype(np.float32)


@pytest.fixture(params=["LMDB", "LEVELDB"])
def backend(request):
    pytest.importorskip("lmdb" if request.param == "LMDB" else "plyvel")
    return request.param


def image_layer(settings="", transform="", source="list.txt", batch=3):
    block = f'image_data_param {{ source: "{source}" batch_size: {batch} {settings} }}'
    return layer("ImageData", "", "data label", f"{block} transform_param {{ {transform} }}")


def window_layer(settings="", transform="", source="windows.txt"):
    block = f'window_data_param {{ source: "{source}" batch_size: 6 fg_fraction: 0.4 {settings} }}'
    return layer("WindowData", "", "data label", f"{block} transform_param {{ {transform} }}")


def write_windows(foreground, background, name="windows.txt"):
    text = "# 0\n0.png\n3\n9\n11\n2\n5 0.9 {} {} {} {}\n7 0.4 0 0 1 1\n".format(*foreground)
    text += "# 1\n1.png\n3\n9\n11\n1\n3 0.1 {} {} {} {}\n".format(*background)
    Path(name).write_text(text)
    return 'root_folder: "my pictures/" bg_threshold: 0.3'


def labels(net, batches):
    return [int(v) for _ in range(batches) for v in net.forward()["label"].flatten()]


def assert_reads_as_caffe(folder, texts, tolerance=0.0):
    files = [write(folder, text, name=f"net{index}.prototxt") for index, text in enumerate(texts)]
    recordings = ask_caffe(folder, *({"prototxt": file, "batches": 5} for file in files))
    for file, recording in zip(files, recordings, strict=True):
        net = Net(file)
        for name, blob in net.blobs.items():
            assert blob.shape == tuple(recording[f"setup/{name}"]), file.read_text()
        for batch in range(5):
            for name, values in net.forward().items():
                expected = recording[f"{batch}/{name}"]
                assert values.shape == expected.shape
                np.testing.assert_allclose(values, expected, 0, tolerance, err_msg=file.read_text())


@needs_caffe
@pytest.mark.slow
def test_databases_read_as_in_caffe(backend, pictures, tmp_path):
    write_blob("mean.binaryproto", MEAN)
    files = sorted(Path("my pictures").iterdir())
    encoded = [schema.bvlc().Datum(data=f.read_bytes(), encoded=True, label=-1) for f in files]
    write_database("raw", RECORDS, backend)
    write_database("float", [datum(image / np.float32(-7)) for image in PIXELS], backend)
    write_database("encoded", [message.SerializeToString() for message in encoded], backend)
    write_database("mixed", [datum(p[:, : 4 + i, : 11 - i]) for i, p in enumerate(PIXELS)], backend)
    transforms = [
        "",
        "scale: 0.017 mean_value: 104 mean_value: 117 mean_value: 123.5",
        'crop_size: 6 mean_file: "mean.binaryproto" scale: 0.5',
        "mean_value: 3 force_color: true",
    ]
    texts = [data_layer(s, 3, backend, t) for s in ("raw", "float", "encoded") for t in transforms]
    texts += [
        data_layer("raw", 16, backend, tops="data"),
        data_layer("mixed", 1, backend),
        data_layer("mixed", 3, backend, "crop_size: 3"),
        data_layer("encoded", 3, backend, "force_gray: true"),
        data_layer("raw", 2, backend).replace("batch_size", "scale: 2 rand_skip: 3 batch_size"),
        f'layers {{ type: DATA top: "data" data_param {{ source: "raw" backend: {backend} '
        "batch_size: 2 scale: 2 crop_size: 4 } }",
    ]
    assert_reads_as_caffe(tmp_path, texts)


@needs_caffe
@pytest.mark.slow
def test_images_and_hdf5_read_as_in_caffe(pictures, tmp_path):
    write_blob("mean.binaryproto", MEAN)
    Path("bare.txt").write_text("3.png 1\n5.png -2\n")
    parts = [
        {"a": PIXELS[:2], "b": np.array([0.1, 2])},
        {"a": PIXELS[2:].astype(">f4"), "b": np.arange(5, dtype=np.int16)},
    ]
    listing = write_hdf5(tmp_path, *parts)
    texts = [
        image_layer(),
        image_layer("is_color: false new_height: 5 new_width: 17", "mean_value: 7"),
        image_layer("", 'crop_size: 4 mean_file: "mean.binaryproto" scale: 0.1'),
        image_layer('root_folder: "my pictures/"', source="bare.txt"),
        *(hdf5_layer(listing, batch, "a b") for batch in (1, 3, 16)),
    ]
    assert_reads_as_caffe(tmp_path, texts)


@needs_caffe
@pytest.mark.slow
def test_windows_are_warped_as_in_caffe(pictures, tmp_path):
    """With one window of each kind, nothing is left to chance."""
    write_blob("mean.binaryproto", MEAN)
    rng, texts = np.random.default_rng(0), []
    for index in range(24):
        xs, ys = (np.sort(rng.integers(size, size=(2, 2))) for size in (11, 9))
        boxes = [(x[0], y[0], x[1], y[1]) for x, y in zip(xs, ys, strict=True)]
        settings = write_windows(*boxes, f"windows{index}.txt") + f" context_pad: {index % 3}"
        settings += ' crop_mode: "square" scale: 0.5 cache_images: true' * (index % 2)
        mean = ['mean_file: "mean.binaryproto"', "mean_value: 9 scale: 3", ""][index // 8]
        texts.append(window_layer(settings, f"crop_size: 7 {mean}", f"windows{index}.txt"))
    assert_reads_as_caffe(tmp_path, texts)


@needs_caffe
@pytest.mark.slow
def test_mirrored_windows_are_among_caffes(pictures, tmp_path):
    write_blob("mean.binaryproto", MEAN)
    settings = write_windows((0, 1, 4, 6), (7, 3, 10, 8)) + " context_pad: 2"
    file = write(
        tmp_path, window_layer(settings, 'crop_size: 7 mirror: true mean_file: "mean.binaryproto"')
    )
    (recording,), net = ask_caffe(tmp_path, {"prototxt": file, "batches": 20}), Net(file)
    theirs = {row.tobytes() for batch in range(20) for row in recording[f"{batch}/data"]}
    assert {row.tobytes() for _ in range(20) for row in net.forward()["data"].numpy()} == theirs
    assert len(theirs) == 4


@pytest.mark.parametrize("phase", ["train", "test"])
def test_crops_and_mirrors_are_drawn_evenly_with_the_mean_at_the_source(phase, pictures):
    write_blob("mean.binaryproto", MEAN)
    Path("list.txt").write_text("my pictures/0.png 0")
    transform = 'crop_size: 8 mirror: true mean_file: "mean.binaryproto" scale: 2'
    batch = Net(define(image_layer("", transform, batch=640)), phase=phase).forward()["data"]
    whole = (pictures[0] - MEAN[0]) * 2
    corners = [(y, x) for y in range(2) for x in range(4)] if phase == "train" else [(0, 1)]
    crops = [whole[:, y : y + 8, x : x + 8] for y, x in corners]
    expected = {crop[..., ::step].tobytes() for crop in crops for step in (1, -1)}
    found = Counter(row.tobytes() for row in batch.numpy())
    assert found.keys() == expected
    assert min(found.values()) > 640 / len(expected) / 2


@pytest.fixture(params=["Data", "ImageData", "HDF5Data"])
def seven_labels(request, pictures, tmp_path):
    """Makes a layer that reads the labels 0 to 6, three at a time."""
    if request.param == "Data":
        pytest.importorskip("lmdb")
        return lambda settings="": data_layer(write_database("db", RECORDS), 3)
    if request.param == "ImageData":
        return image_layer
    listing = write_hdf5(tmp_path, {"label": [0, 1]}, {"label": [2]}, {"label": [3, 4, 5, 6]})
    return lambda settings="": hdf5_layer(listing, 3, "label", settings)


@pytest.mark.slow
def test_ranks_take_turns_in_training_only(seven_labels):
    net = define(seven_labels())
    for rank in range(3):
        assert labels(Net(net, phase="train", share=(rank, 3)), 4) == [
            i % 7 for i in range(rank, 36, 3)
        ]
    assert labels(Net(net, share=(1, 3)), 3) == [0, 1, 2, 3, 4, 5, 6, 0, 1]


@pytest.mark.parametrize("seven_labels", ["ImageData", "HDF5Data"], indirect=True)
def test_each_shuffled_pass_is_whole_across_the_ranks(seven_labels):
    shares = []
    for rank in range(2):
        torch.manual_seed(1)
        shares.append(
            labels(Net(define(seven_labels("shuffle: true")), phase="train", share=(rank, 2)), 7)
        )
    passes = np.array(shares).T.reshape(6, 7)
    assert (np.sort(passes) == np.arange(7)).all()
    assert len(np.unique(passes, axis=0)) > 4


@pytest.mark.slow
def test_a_dropped_net_ends_its_threads(seven_labels):
    before = set(threading.enumerate())
    Net(define(seven_labels())).forward()
    for thread in set(threading.enumerate()) - before:
        for _ in range(200):
            gc.collect()
            thread.join(0.05)
            if not thread.is_alive():
                break
        assert not thread.is_alive()


def test_shuffled_gives_every_order_about_equally_often():
    rng = np.random.default_rng(0)
    for length in (1, 2, 255, 256, 257, 70_000):
        assert sorted(shuffled(length, rng)) == list(range(length))
    counts = Counter(tuple(shuffled(4, rng)) for _ in range(2400))
    assert len(counts) == 24
    assert sum((count - 100) ** 2 / 100 for count in counts.values()) < 50  # chi-square, p = 0.001


def test_rand_skip_moves_the_start_of_an_image_list(pictures):
    starts = {labels(Net(define(image_layer("rand_skip: 3"))), 1)[0] for _ in range(30)}
    assert starts == {0, 1, 2}


@pytest.mark.slow
def test_reading_leaves_a_database_untouched_and_unlocked(backend, tmp_path):
    records = [datum(PIXELS[index % 7], index) for index in range(2500)]
    folder = write_database(tmp_path / "db", records, backend)

    def state():
        return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.iterdir()}

    before, nets = state(), [Net(define(data_layer(folder, 900, backend))) for _ in range(2)]
    assert labels(nets[0], 3) == labels(nets[1], 3) == [*range(2500), *range(200)]
    assert len(DatumDataset(folder)) == 2500
    del nets
    gc.collect()
    assert state() == before


@pytest.mark.slow
def test_a_dataset_serves_a_loader_with_workers(backend, tmp_path):
    dataset = DatumDataset(write_database(tmp_path / "db", RECORDS, backend), torch.neg)
    assert (dataset[-1][1], dataset.keys[2]) == (6, b"00000002")
    loader = torch.utils.data.DataLoader(dataset, 2, num_workers=1, multiprocessing_context="fork")
    images, found = map(torch.cat, zip(*loader, strict=True))
    assert found.tolist() == list(range(7))
    np.testing.assert_array_equal(-images, PIXELS)
    np.testing.assert_array_equal(-pickle.loads(pickle.dumps(dataset))[3][0], PIXELS[3])


@pytest.mark.parametrize(
    ("bad", "complaint"),
    [
        (b"\xff\xff", "not a Datum"),
        (b"", "states the shape"),
        (datum(PIXELS[0]).replace(b"\x08\x03", b"\x08\x04", 1), "holds 297 values"),
        (datum(PIXELS[0, :, 1:]), "its batch starts with"),
        (schema.bvlc().Datum(data=b"JFIF", encoded=True).SerializeToString(), "not an image"),
    ],
)
@pytest.mark.slow
def test_a_bad_record_is_named_when_its_turn_comes(bad, complaint, pictures):
    pytest.importorskip("lmdb")
    net = Net(define(data_layer(write_database("db", [*RECORDS[:4], bad]), 3)))
    net.forward()
    for _ in range(2):
        with pytest.raises(
            CaffeError, match=f"net.prototxt: layer 'data'.*db: record '00000004'.*{complaint}"
        ):
            net.forward()


def test_a_damaged_end_of_a_leveldb_is_not_taken_for_its_end(tmp_path):
    with pytest.importorskip("plyvel").DB(str(tmp_path), create_if_missing=True) as database:
        for index in range(30):
            database.put(b"%08d" % index, RECORDS[index % 7])
        database.compact_range()
    (table,) = tmp_path.glob("*.ldb")
    content = bytearray(table.read_bytes())
    content[-300] ^= 1
    table.write_bytes(content)
    with pytest.raises(FormatError, match="checksum"):
        Net(define(data_layer(tmp_path, 30, "LEVELDB"))).forward()


@pytest.mark.slow
def test_a_wrong_database_is_explained(backend, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    other = "LMDB" if backend == "LEVELDB" else "LEVELDB"
    write_database("db", RECORDS * 100, backend)
    write_database("empty", [], backend)
    for source, kind, complaint in [
        ("db", other, f"set the backend to {backend}"),
        (".", backend, "not a database"),
        ("empty", backend, "is empty"),
    ]:
        with pytest.raises(FormatError, match=complaint):
            Net(define(data_layer(source, 1, kind)))
    with pytest.raises(FileNotFoundError, match="working directory.*layer 'data' of net.prototxt"):
        Net(define(data_layer("absent", 1, backend)))
    assert not Path("absent").exists()
    for table in Path("db").glob("*db"):
        table.write_bytes(table.read_bytes()[: table.stat().st_size // 2])
    with pytest.raises(FormatError, match="db: cannot read"):
        Net(define(data_layer("db", 700, backend))).forward()


@pytest.mark.parametrize(
    ("settings", "transform", "complaint"),
    [
        ("", "crop_size: 10", "0.png.*too small for crop_size 10"),
        ("", "mean_value: 1 mean_value: 2", "one mean_value"),
        ("", 'mean_value: 1 mean_file: "mean.binaryproto"', "not both"),
        ("is_color: false", 'mean_file: "mean.binaryproto"', "the mean in mean.binaryproto"),
        ("new_height: 3", "", "both new_height and new_width"),
    ],
)
def test_settings_that_do_not_fit_the_images(settings, transform, complaint, pictures):
    write_blob("mean.binaryproto", MEAN)
    with pytest.raises(CaffeError, match=complaint):
        Net(define(image_layer(settings, transform)))


def test_a_missing_image_is_named_and_read_once_it_is_back(pictures):
    Path("my pictures/4.png").rename("4.png")
    net = Net(define(image_layer()))
    net.forward()
    with pytest.raises(FileNotFoundError, match="layer 'data'.*my pictures/4.png"):
        net.forward()
    Path("4.png").rename("my pictures/4.png")
    assert labels(net, 2) == [3, 4, 5, 6, 0, 1]


def test_lists_as_people_save_them(pictures, tmp_path):
    Path("my pictures/1.png").rename("é 1.png")
    text = "\ufeffmy pictures/0.png 4 \r\n\r\né 1.png\t+5\r\nmy pictures/2.png   6.0\r\n\r\n"
    Path("list.txt").write_bytes(text.encode())
    outputs = Net(define(image_layer())).forward()
    np.testing.assert_array_equal(outputs["data"], pictures[:3])
    assert outputs["label"].tolist() == [4, 5, 6]

    write_hdf5(tmp_path, {"label": [1]}, {"label": [2]}, {"label": [3]})
    Path("part0.h5").rename("é 0.h5")
    Path("list.txt").write_bytes("\ufeffé 0.h5\r\n\r\npart1.h5\tpart2.h5".encode())
    assert labels(Net(define(hdf5_layer("list.txt", 4, "label"))), 1) == [1, 2, 3, 1]


@pytest.mark.parametrize("label", ["cat", "0.9", "2.7", "1.2e+01", "3,4", "2147483648", "nan"])
def test_a_label_that_caffe_would_misread_is_refused(label, pictures):
    Path("list.txt").write_text(f"my pictures/0.png 1\nmy pictures/1.png {label}\n")
    with pytest.raises(FormatError, match=f"list.txt:2: the line ends in '{re.escape(label)}'"):
        Net(define(image_layer()))


def test_a_list_has_labels_on_every_line_or_on_none(pictures):
    Path("my pictures/0.png").rename("0042.png")
    Path("list.txt").write_text("0042.png\n0042.png\n")
    with pytest.warns(CaffeWarning, match="has no labels"):
        assert labels(Net(define(image_layer())), 1) == [0, 0, 0]
    for text, line in [("0042.png 1\n\n0042.png\n", 3), ("0042.png\n0042.png 1\n", 1)]:
        Path("list.txt").write_text(text)
        with pytest.raises(FormatError, match=f"list.txt:{line}: this line has no label"):
            Net(define(image_layer()))
    Path("list.txt").write_text("0042.png 2000000000\n0042.png 007\n0042.png -3.000e+00\n")
    assert labels(Net(define(image_layer())), 1) == [2_000_000_000, 7, -3]


@pytest.mark.skipif(sys.platform != "linux", reason="needs file names that are not UTF-8")
def test_a_listed_name_may_be_any_bytes(pictures, tmp_path):
    name = os.fsdecode(b"caf\xe9\xc2\xa0\xc2\x85")
    write_hdf5(tmp_path, {"label": [8]})
    Path("part0.h5").rename(f"{name}.h5")
    Path("my pictures/0.png").rename(f"{name}.png")
    for text, listing in [
        (image_layer(), f"{name}.png 8"),
        (hdf5_layer("list.txt", 1, "label"), f"{name}.h5 {name}.h5"),
        (
            window_layer("", "crop_size: 4", "list.txt"),
            f"# 0\n{name}.png\n3 9 11 2\n8 1 0 0 4 4\n0 0 0 0 4 4",
        ),
    ]:
        Path("list.txt").write_bytes(os.fsencode(listing))
        assert labels(Net(define(text)), 1)[-1] == 8
        Path("list.txt").write_text("a b", "utf-16")
        with pytest.raises(FormatError, match="list.txt:1: this is not text in UTF-8"):
            Net(define(text))


@pytest.mark.parametrize("progressive", [0, 1])
def test_a_cut_off_jpeg_is_filled_in_as_by_imread(progressive, pictures, capsys):
    cv2 = sys.modules["cv2"]
    pixels = np.random.default_rng(0).integers(256, size=(40, 48, 3), dtype=np.uint8)
    whole = cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_PROGRESSIVE, progressive])[1].tobytes()
    read = 0
    for size in [*range(100, len(whole), 131), len(whole) - 2, len(whole) - 1]:
        Path("a.jpg").write_bytes(whole[:size])
        if (expected := cv2.imread("a.jpg")) is None:
            with pytest.raises(FormatError, match="a.jpg: this is not an image"):
                read_image("a.jpg", True)
        else:
            np.testing.assert_array_equal(read_image("a.jpg", True), expected.transpose(2, 0, 1))
            read += 1
    assert read > 10
    assert "a.jpg is cut off" in capsys.readouterr().err


def test_an_hdf5_dataset_past_caffes_limit_is_refused(tmp_path):
    listing = write_hdf5(tmp_path, {})
    with h5py.File(tmp_path / "part0.h5", "w") as file:
        file.create_dataset("data", (10**7, 1000), "f4", chunks=True)
    with pytest.raises(ShapeError, match="part0.h5.*/data.*40.0 GB; split it"):
        Net(define(hdf5_layer(listing, 1, "data")))


@pytest.mark.parametrize(
    ("second", "complaint"),
    [
        ({"a": np.ones((2, 3)), "c": [1, 2]}, "no dataset 'b'"),
        ({"a": np.ones((2, 3)), "b": [1]}, "equally many rows"),
        ({"a": np.ones((2, 4)), "b": [1, 2]}, "rows of /a have shape"),
        ({"a": np.ones((2, 3)), "b": [b"x", b"y"]}, "rows of numbers"),
    ],
)
def test_a_bad_hdf5_file_is_named(second, complaint, tmp_path):
    listing = write_hdf5(tmp_path, {"a": np.ones((2, 3)), "b": [1, 2]}, second)
    with pytest.raises(CaffeError, match=f"part1.h5.*{complaint}"):
        Net(define(hdf5_layer(listing, 3, "a b"))).forward()
    with pytest.raises(FormatError, match="text file that lists"):
        Net(define(hdf5_layer(tmp_path / "part0.h5", 3, "a b")))


def test_memory_data_cycles_and_leaves_the_arrays_alone(device):
    block = "memory_data_param { batch_size: 2 channels: 1 height: 1 width: 1 }"
    net = Net(
        define(layer("MemoryData", "", "x label", block), layer("ReLU", "x", "x")), device=device
    )
    assert (net.inputs, net.blobs["label"].shape) == ([], (2,))
    with pytest.raises(UsageError, match="set_input_arrays"):
        net.forward()
    data = np.array([-1, 2, 3, 4], np.float32).reshape(4, 1, 1, 1)
    with pytest.raises(ShapeError, match="whole batches"):
        net.set_input_arrays(data[:3], np.arange(3))
    net.set_input_arrays(data, np.arange(4))
    first = net.forward()
    data[2] = 9
    assert (first["x"].flatten().tolist(), first["label"].shape) == ([0, 2], (2, 1, 1, 1))
    assert net.forward()["x"].flatten().tolist() == [9, 4]
    assert labels(net, 2) == [0, 1, 2, 3]
    assert data[0] == -1


def test_hdf5_output_appends_in_a_net_and_writes_nothing_from_the_module(device, tmp_path):
    path = write(tmp_path, "old", name="out.h5")
    output = layer("HDF5Output", "x t", "", f'hdf5_output_param {{ file_name: "{path}" }}')
    definition, x = define(inputs(x=(2, 3), t=(2,)), output, layer("ReLU")), torch.randn(4, 3)
    with pytest.warns(CaffeWarning, match="only a torchcaffe.Net writes"):
        torchcaffe.load(definition)(x[:2], x[:2, 0])
    assert path.read_text() == "old"
    net = Net(definition, device=device)
    for rows in x.split(2):
        net.forward(x=rows, t=rows[:, 0])
    with h5py.File(path) as file:
        np.testing.assert_array_equal(file["data"], x.view(4, 3, 1, 1))
        np.testing.assert_array_equal(file["label"], x[:, 0].reshape(4, 1, 1, 1))


def test_input_shapes_keep_a_source_closed():
    definition = define(data_layer("absent", 2))
    assert Net(definition, input_shapes={"data": (1, 2), "label": (1,)}).inputs == ["data", "label"]
    with pytest.raises(UsageError, match="also give 'label'"):
        Net(definition, input_shapes={"data": (1, 2)})
