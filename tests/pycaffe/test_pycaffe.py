import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import caffe
import torchcaffe

from ..support.nets import FORCE, fc, inputs, layer, write
from ..support.recording import assert_close
from ..support.reference import needs_caffe, run_caffe_python

NET = (
    FORCE,
    inputs(x=(2, 3)),
    fc("x", "h", 4),
    layer("ReLU", "h", "h", "relu_param { negative_slope: 0.1 }", "relu"),
    layer("TanH", "h", "h", 'include { phase: TRAIN stage: "s" min_level: 1 }', "staged"),
    fc("h", "y"),
    layer("Reduction", "h", "B", "reduction_param { operation: SUMSQ } loss_weight: 0.5"),
)


@needs_caffe
@pytest.mark.slow
def test_a_script_sees_what_it_sees_in_real_caffe(tmp_path):
    prototxt = write(tmp_path, *NET)
    torchcaffe.Net(prototxt).save(tmp_path / "w")
    arguments = [Path(__file__).parents[1] / "support/pycaffe_script.py", prototxt, tmp_path / "w"]
    theirs = json.loads(run_caffe_python(*arguments, tmp_path / "theirs").stdout)
    ours = json.loads(subprocess.check_output([sys.executable, *arguments, tmp_path / "ours"]))
    assert ours["facts"] == theirs["facts"]
    for step, arrays in theirs["numbers"].items():
        assert set(ours["numbers"][step]) == set(arrays), step
        for name, values in arrays.items():
            assert_close(ours["numbers"][step][name], values, f"{step}: {name}")


def test_views_are_live(tmp_path):
    net = caffe.Net(write(tmp_path, inputs(x=(2,)), layer("AbsVal")), caffe.TEST)
    x, y = net.blobs["x"].data, net.forward()["y"]
    x[...] = [-1, 2]
    net.forward()
    np.testing.assert_array_equal(y, [1, 2])
