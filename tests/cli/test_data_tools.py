"""What convert_imageset, compute_image_mean and extract_features refuse, and the `all` extra."""

from pathlib import Path

import numpy as np
import pytest
from packaging.requirements import Requirement

from tests.support.nets import inputs, layer, write
from tests.support.reference import ROOT
from tests.support.training import data_layer, dense
from torchcaffe import Net
from torchcaffe.data import DatumDataset
from torchcaffe.formats import read_blob

from ..data.test_data import backend  # noqa: F401
from ..data.test_mishaps import full_disk


@pytest.fixture
def database(pictures, run):
    pytest.importorskip("lmdb")
    run("convert_imageset ./ list.txt db")


def files():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def test_convert_imageset_makes_no_database_of_the_wrong_images(database, run):
    Path("few.txt").write_text(Path("list.txt").read_text() + "absent.png 1\n" * 8)
    Path("scores.txt").write_text("my pictures/0.png 0.9\n")
    Path("link").symlink_to("nowhere")
    before = files()
    for arguments, complaint in [
        ("./ few.txt new", "most of its 15 images"),
        ("./ scores.txt new", "ends in '0.9'"),
        ("-resize_height 4 ./ list.txt new", "give both"),
        ("-resize_width 4 -resize_height=-4 ./ list.txt new", "give both"),
        ("./ list.txt db", "already exists"),
        ("./ list.txt link", "already exists"),
    ]:
        assert complaint in run(f"convert_imageset {arguments}", expect=1)
    assert files() == before


def test_convert_imageset_leaves_nothing_on_a_full_disk(pictures, backend, run):  # noqa: F811
    before = files()
    with full_disk(50_000):
        sizes = "-resize_height 99 -resize_width 99"
        log = run(f"convert_imageset -backend {backend} {sizes} ./ list.txt db", expect=1)
    assert "cannot write db" in log
    assert files() == before


@pytest.mark.slow
def test_compute_image_mean_replaces_only_a_mean(database, pictures, run, tmp_path):
    run("convert_imageset ./ list.txt other")
    Net(write(tmp_path, data_layer("db", 3), dense("data", "fc", 4))).save("net.caffemodel")
    before = files()
    for output in ("db/data.mdb", "other/data.mdb", "other", "list.txt", "net.caffemodel"):
        assert output in run(f"compute_image_mean db {output}", expect=1)
    assert files() == before
    for _ in range(2):
        run("compute_image_mean db mean")
    np.testing.assert_allclose(read_blob("mean")[0], pictures.mean(0), 1e-6)


@pytest.mark.slow
def test_extract_features_stores_nothing_made_up(database, run, tmp_path):
    body = [dense("data", "fc", 4), dense("fc", "out", 2)]
    Net(write(tmp_path, data_layer("db", 3), *body)).save("w")
    write(tmp_path, data_layer("db", 3), body[0], dense("fc", "oot", 2), name="misspelt")
    write(tmp_path, inputs(data=(1, 3, 9, 11)), *body, name="deploy")
    before = files()
    for arguments, complaint in [
        ("misspelt oot new 1", "do not cover these layers: 'oot'"),
        ("deploy fc new 1", "no data layer fills 'data'"),
        ("net.prototxt fc new 0", "1 or more"),
        ("net.prototxt fc,out new,./new 1", "2 different databases"),
        ("net.prototxt fc,out new,db 1", "already exists"),
        ("net.prototxt fc w 1", "already exists"),
    ]:
        assert complaint in run(f"extract_features w {arguments} lmdb", expect=1)
    assert files() == before


@pytest.mark.slow
def test_extract_features_lets_the_user_choose_the_crop(database, pictures, run, tmp_path):
    summing = "convolution_param { num_output: 1 kernel_size: 1 weight_filler { value: 1 } %s }"
    body = [
        layer("Convolution", "data", "wide", summing % "pad: 2"),
        layer("Deconvolution", "wide", "up", summing % ""),
    ]
    Net(write(tmp_path, data_layer("db", 1), *body)).save("w")
    write(tmp_path, data_layer("db", 1), *body, layer("Crop", "up data", "cut"))
    command = "extract_features w net.prototxt cut {0} 1 lmdb --fork-option {0}"
    assert "hed_crop" in run("extract_features w net.prototxt cut new 1 lmdb", expect=1)
    padded = np.pad(pictures[0].sum(0), 2)
    for option, start in [("hed_crop", 2), ("bvlc_crop", 0)]:
        run(command.format(option))
        expected = padded[start : start + 9, start : start + 11]
        np.testing.assert_array_equal(DatumDataset(option)[0][0][0], expected)


@pytest.mark.parametrize(
    ("platform", "machine", "python", "lacking"),
    [
        ("linux", "x86_64", "3.12", set()),
        ("linux", "x86_64", "3.13", {"leveldb"}),
        ("linux", "aarch64", "3.10", {"leveldb"}),
        ("darwin", "x86_64", "3.11", {"leveldb"}),
        ("darwin", "arm64", "3.12", {"leveldb"}),
        ("win32", "AMD64", "3.12", {"leveldb"}),
        ("win32", "ARM64", "3.12", {"leveldb", "tensorboard"}),
    ],
)
def test_the_all_extra_leaves_out_what_needs_a_compiler(platform, machine, python, lacking):
    project = pytest.importorskip("tomllib").loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    place = {"sys_platform": platform, "platform_machine": machine, "python_version": python}
    wanted = [
        r for r in map(Requirement, extras["all"]) if not r.marker or r.marker.evaluate(place)
    ]
    assert extras.keys() - {"all", "dev"} - {e for r in wanted for e in r.extras} == lacking
