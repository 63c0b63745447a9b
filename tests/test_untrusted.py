"""A stranger's model runs no code, writes no file, and reads nothing outside its own files."""

import shutil
import sys
import zipfile
from pathlib import Path
from xml.etree import ElementTree

import h5py
import numpy as np
import pytest
import torch

import torchcaffe
from torchcaffe import FormatError, converters, formats
from torchcaffe.formats.solver_state import read_solver_state

from .support.nets import define, fc, inputs, layer, write

NAMES = [
    'a"]; b [image="/etc/x',
    "<b>&amp;</b>\\N",
    "../../out",
    "/root",
    "x');import os#",
    "\x1b[2J\n",
]
pytestmark = pytest.mark.filterwarnings("ignore::torchcaffe.CaffeWarning")


def named(name):
    definition = define(inputs(x=(1, 2)), fc())
    source, product = definition.message.layer
    source.top[0] = product.bottom[0] = f"{name}0"
    product.name = product.top[0] = name
    return definition


def test_no_file_that_a_net_names_is_written(run, tmp_path):
    output = layer("HDF5Output", "x y", "", 'hdf5_output_param { file_name: "named.h5" }')
    write(tmp_path, inputs(x=(1, 2)), fc(), output, layer("TanH", "y", "z"))
    torchcaffe.load("net.prototxt")(torch.ones(1, 2))
    for command in ("inspect", "draw -o net.dot", "convert -o net.pt"):
        run(f"{command} net.prototxt")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["net.dot", "net.prototxt", "net.pt"]


def test_drawing_imports_nothing_even_if_allowed(tmp_path):
    python = layer("Python", settings='python_param { module: "this" layer: "s" }')
    converters.draw(define(inputs(x=(1,)), python), tmp_path / "net.dot", allow_python=True)
    assert "this" not in sys.modules


def test_a_pickle_is_not_run(tmp_path):
    class Touches:
        def __reduce__(self):
            return Path.touch, (tmp_path / "touched",)

    torch.save({"y.weight": Touches()}, tmp_path / "w.pt")
    np.save(tmp_path / "mean.npy", np.array([Touches()]))
    definition = define(inputs(x=(1, 2)), fc())
    for call in (
        lambda: torchcaffe.load(definition, tmp_path / "w.pt"),
        lambda: converters.convert(definition, tmp_path / "w.pt", tmp_path / "w.caffemodel"),
        lambda: converters.convert_mean(tmp_path / "mean.npy", tmp_path / "mean.binaryproto"),
    ):
        with pytest.raises(FormatError):
            call()
    assert not (tmp_path / "touched").exists()


@pytest.mark.parametrize("way", ["link", "soft link", "storage", "virtual"])
@pytest.mark.parametrize(
    ("name", "read"), [("data/y/0", formats.read_weights), ("iter", read_solver_state)]
)
def test_hdf5_is_not_followed_out_of_the_file(tmp_path, way, name, read):
    other, raw = str(tmp_path / "other.h5"), tmp_path / "raw"
    raw.write_bytes(bytes(4))
    with h5py.File(other, "w") as file:
        file["secret"] = [7]
    with h5py.File(tmp_path / "given.h5", "w") as file:
        file["current_step"], file["outside"] = [0], h5py.ExternalLink(other, "/secret")
        if way == "storage":
            file.create_dataset(name, (1,), "i4", external=[(str(raw), 0, 4)])
        elif way == "virtual":
            layout = h5py.VirtualLayout((1,), "i8")
            layout[:] = h5py.VirtualSource(other, "secret", (1,))
            file.create_virtual_dataset(name, layout)
        else:
            links = {"link": h5py.ExternalLink(other, "/secret")}
            file[name] = links.get(way, h5py.SoftLink("/outside"))
    with pytest.raises(FormatError):
        read(tmp_path / "given.h5")


def test_a_device_named_as_a_source_is_not_read():
    loss = layer("InfogainLoss", "x l", "y", 'infogain_loss_param { source: "/dev/zero" }')
    with pytest.raises(FileNotFoundError):
        torchcaffe.load(define(inputs(x=(1, 2), l=(1,)), loss))


@pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")
@pytest.mark.parametrize("name", NAMES[:-1])
def test_names_stay_text_in_pictures(name, tmp_path):
    converters.draw(named(name), tmp_path / "net.svg")
    elements = list(ElementTree.parse(tmp_path / "net.svg").iter())
    assert name in [element.text for element in elements if element.tag.endswith("}text")]
    assert sum(element.get("class") == "node" for element in elements) == 3


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.slow
def test_names_stay_text_in_files_and_on_the_terminal(name, run, tmp_path):
    formats.write_definition("net.prototxt", named(name))
    torchcaffe.Net("net.prototxt").save("net.caffemodel")
    np.save("x.npy", np.ones((1, 2)))
    printed = run("inspect net.prototxt net.caffemodel")
    printed += run("predict net.prototxt net.caffemodel x.npy -o y.npz")
    for suffix in (".h5", ".pt", ".pt2"):
        refused = suffix == ".h5" and "/" in name  # Caffe would not load it
        printed += run(f"convert net.prototxt net.caffemodel -o out{suffix}", expect=int(refused))
    assert "\x1b" not in printed
    (member,) = zipfile.ZipFile("y.npz").namelist()
    assert (tmp_path / member).resolve().is_relative_to(tmp_path)
    assert len(list(tmp_path.iterdir())) == 7 - ("/" in name)
