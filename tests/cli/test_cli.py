import io
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import torchcaffe
from torchcaffe import cli

from ..support.nets import conv, fc, inputs, layer, write
from ..support.recording import assert_close
from ..support.reference import ROOT

cv2 = pytest.importorskip("cv2")


@pytest.fixture
def pixels(tmp_path):
    """A net whose y is its input, and a picture for it. Returns that as (C, H, W), in BGR."""
    means = layer("Pooling", "y", "means", "pooling_param { pool: AVE global_pooling: true }")
    torchcaffe.Net(write(tmp_path, inputs(x=(8, 3, 2, 4)), layer("Bias"), means, name="n")).save(
        tmp_path / "w"
    )
    picture = np.arange(24, dtype=np.uint8).reshape(2, 4, 3)
    cv2.imwrite(str(tmp_path / "a.png"), picture)
    return picture.transpose(2, 0, 1).astype(np.float32)


@pytest.mark.slow
def test_help_needs_no_torch():
    script = """import sys, torchcaffe.cli
try: torchcaffe.cli.main(["--help"])
finally: assert "torch" not in sys.modules"""
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    assert "predict" in done.stdout


@pytest.mark.slow
def test_running_a_model_does_not_import_the_compiler(pixels, tmp_path):
    script = """import sys, torchcaffe.cli
assert torchcaffe.cli.main(["predict", "n", "w", "a.png"]) == 0
assert "torch._dynamo" not in sys.modules"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, check=True)


def test_inspect(run, tmp_path):
    write(
        tmp_path,
        inputs(x=(2, 4, 5, 5)),
        conv("x", "[red]c", "num_output: 6 kernel_size: 3 group: 2"),
        fc("[red]c"),
    )
    rows = [" ".join(line.split()) for line in run("inspect net.prototxt").splitlines()]
    assert rows[3] == "[red]c Convolution [red]c 2x6x3x3 6x2x3x3, 6 114 3,888"
    assert rows[4] == "y InnerProduct y 2x2 2x54, 2 110 432"
    assert rows[-2:] == ["Parameters: 224", "FLOPs: 4,320 (2 for each multiply-add)"]


def test_inspect_lists_what_is_unsupported_or_without_weights(run, tmp_path):
    torchcaffe.Net(write(tmp_path, inputs(x=(1, 2)), fc("x", "a"), fc("a", "old"))).save(
        tmp_path / "w"
    )
    write(
        tmp_path,
        layer("Data", "", "x"),
        fc("x", "a"),
        fc("a", "new"),
        layer("Odd", "new"),
        fc("y", "z"),
    )
    out = run("inspect net.prototxt w --input-shape x=1,2", expect=1)
    assert "left without weights: 'new'" in out
    assert "for no layer here: 'old'" in out
    assert "net.prototxt:4: layer 'y' (Odd): layer type 'Odd' is not supported" in out
    assert "Parameters: at least 12" in out
    assert "--input-shape x=N,C,H,W" in run("inspect net.prototxt", expect=1)


def test_a_layer_without_weights_is_refused(run, tmp_path):
    torchcaffe.Net(write(tmp_path, inputs(x=(1, 2)), fc("x", "a"), fc("a", "old"))).save("w")
    write(tmp_path, inputs(x=(1, 2)), fc("x", "a"), fc("a", "new"))
    np.save("x.npy", np.ones(2))
    for options in ("", "--strict", "--phase train"):
        assert "'new'" in run(f"predict net.prototxt w x.npy -o y.npy {options}", expect=1)
    assert not Path("y.npy").exists()
    assert "warning" in run("predict net.prototxt w x.npy --no-strict")
    assert "warning" not in run("predict net.prototxt w x.npy --blob a")
    assert "Problems" in run("inspect net.prototxt w", expect=1)
    assert "Notes" in run("inspect net.prototxt w --phase train")


def test_only_a_computing_command_in_its_own_process_tunes_malloc(run, pixels, monkeypatch):
    tuned = []
    monkeypatch.setattr(cli, "tune_allocator", lambda: tuned.append(sys.argv[1]))
    for command in ("inspect n", "predict n w a.png"):
        monkeypatch.setattr(sys, "argv", ["torchcaffe", *command.split()])
        run(command)
        assert cli.main() == 0
    assert tuned == ["predict"]


def test_a_label_that_stdout_cannot_encode_is_escaped(run, pixels, monkeypatch):
    Path("labels").write_text("a\nb\n猫\n", encoding="utf-8")
    monkeypatch.setattr(cli, "tune_allocator", lambda: None)
    monkeypatch.setattr(sys, "argv", ["", "predict", "n", "w", "a.png", "--labels", "labels"])
    monkeypatch.setattr(
        sys, "stdout", io.TextIOWrapper(raw := io.BytesIO(), "cp1252", write_through=True)
    )
    assert cli.main() == 0
    assert b"2  \\u732b" in raw.getvalue()


def test_predict_prints_the_top_classes(run, pixels, tmp_path):
    (tmp_path / "labels").write_bytes("\ufeffblue\r\ngreen\r\nrougé\r\n\r\n".encode())
    assert run("predict n w a.png --labels labels --top 2 --mean 0").splitlines() == [
        "a.png",
        "  means:",
        "     12.500000  2  rougé",
        "     11.500000  1  green",
        "images for 'x': bgr, 0 to 255, resized to 2x4 with smoothing, mean 0, scale 1",
    ]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--mean 2 --scale 1/4", lambda x: (x - 2) / 4),
        ("--channel-order rgb --mean 1,2,3", lambda x: x[::-1] - np.reshape([1, 2, 3], (3, 1, 1))),
        ("--mean mean.binaryproto", lambda x: x - np.arange(72).reshape(3, 4, 6)[:, 1:3, 1:5]),
        ("--mean mean.npy", lambda x: x - np.arange(72).reshape(3, 4, 6)[:, 1:3, 1:5]),
        ("--transpose --keep-size", lambda x: x.transpose(0, 2, 1)),
        ("--transpose --input-shape x=1,3,4,2", lambda x: x.transpose(0, 2, 1)),
        ("--input-shape x=1,3,1,4", lambda x: x.mean(1, keepdims=True)),
    ],
    ids=range(7),
)
def test_predict_prepares_images(run, pixels, options, expected):
    mean = np.arange(72).reshape(3, 4, 6)
    np.save("mean.npy", mean)
    torchcaffe.formats.write_blob("mean.binaryproto", mean[None])
    run(f"predict n w a.png --blob y -o out.npy {options}")
    assert_close(np.load("out.npy"), expected(pixels)[None])


def test_predict_joins_images_and_arrays(run, pixels):
    np.save("one.npy", pixels * 2)
    np.save("two.npy", np.stack([pixels * 3, pixels * 4]).astype(np.int16))
    run("predict n w a.png one.npy --blob y two.npy --blob means --save out.npz")
    assert_close(np.load("out.npz")["y"], [pixels * factor for factor in (1, 2, 3, 4)])
    assert np.load("out.npz")["means"].shape == (4, 3, 1, 1)


def test_predict_with_several_inputs(run, tmp_path):
    prototxt = write(tmp_path, inputs(a=(1, 2), b=(1, 2)), layer("Eltwise", "a b"), name="n")
    torchcaffe.Net(prototxt).save("w")
    np.save("a.npy", [[1, 2]])
    assert "4.000000  1" in run("predict n w b=a.npy a=a.npy")
    assert "NAME=FILE" in run("predict n w a.npy", expect=1)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("predict w n a.png", "prototxt comes first"),
        ("predict n w absent.png", "absent.png: No such file"),
        ("predict n w n", "n: this is neither an image nor"),
        ("predict n w a.png --blob mean", "did you mean 'means'"),
        ("predict n w a.png --mean 1,2", r"mean of shape (2)"),
        ("predict n w a.png --labels n --blob y", "has 3 labels"),
        ("predict n w a.png --labels empty", "empty: this file is empty"),
        ("predict n w a.png --labels latin", "latin:2: this is not text in UTF-8"),
        ("predict n w a.png --labels names.npy -o names.npy", "also an input"),
        ("predict n w a.png -o absent/out.npy", "folder does not exist"),
        ("predict n w flat.npy", "flat.npy: n: layer 'y'"),
        ("predict n w flat.npy -o flat.npy", "also an input"),
        ("predict n w a.png -o out.txt", ".npz or .npy"),
        ("predict n w a.png --device abacus", "cannot be used"),
        ("inspect a.png", "binary file"),
    ],
)
def test_errors_are_one_message(run, pixels, command, message):
    np.save("flat.npy", np.zeros(5))
    Path("empty").write_text("\n")
    Path("names.npy").write_text("a\nb\nc\n")
    Path("latin").write_bytes("bleu\nverdâtre\nrouge\n".encode("latin-1"))
    assert message in run(command, expect=1)


def test_images_without_opencv_name_the_extra(run, pixels, monkeypatch):
    monkeypatch.setitem(sys.modules, "cv2", None)
    assert "[images]" in run("predict n w a.png", expect=1)


def test_the_example_classifies_its_pictures(run, monkeypatch):
    monkeypatch.chdir(ROOT / "examples/fashion_mnist")
    for path in sorted(ROOT.glob("examples/fashion_mnist/images/*.png")):
        options = "--scale 1/255 --labels labels.txt --top 1"
        label = run(f"predict net.prototxt net.caffemodel images/{path.name} {options}").split(
            "  "
        )[-1]
        assert label.lower().replace(" ", "-").startswith(path.stem)
    assert (ROOT / "examples/fashion_mnist/net.caffemodel").stat().st_size < 500_000


def test_predict_in_train_uses_the_batchs_statistics(run, tmp_path):
    torchcaffe.Net(write(tmp_path, inputs(x=(2, 1)), layer("BatchNorm"))).save("net.caffemodel")
    np.save("x.npy", [[1.0], [3.0]])
    run("predict net.prototxt net.caffemodel x.npy --phase train -o y.npy")
    np.testing.assert_allclose(np.load("y.npy"), [[-1], [1]], atol=1e-4)
