"""Any input gives a result or a CaffeError. scripts/fuzz searches much further."""

import random

import pytest

import torchcaffe

from .support.fuzzing import TARGETS, mutated
from .support.nets import layer, write


@pytest.mark.parametrize("name", TARGETS)
@pytest.mark.slow
def test_damaged_files_give_a_result_or_a_caffe_error(name, tmp_path):
    (target, make_seeds), rng, faults = TARGETS[name], random.Random(0), []
    seeds, path = make_seeds(tmp_path), tmp_path / "input"
    for _ in range(1000):
        path.write_bytes(content := mutated(name, rng.choice(seeds), rng))
        try:
            target(path)
        except Exception as error:
            faults.append((error, content))
    assert faults == []


@pytest.mark.parametrize(
    "text",
    [
        "layer { input_param {} bo [ } }",
        "layer group: 4 {}",
        'layer { type: "PriorBox" prior_box_param { min_size: 1 aspect_ratio: inf } }',
        layer("Scale", settings="scale_param { axis: 2147483647 }"),
        layer("Scale", settings="scale_param { num_axes: 2147483647 }"),
        layer("Gain", settings='gain_param { name: "never closed\n }'),
    ],
)
def test_faults_that_fuzzing_found(text, tmp_path):
    path = write(tmp_path, text)
    TARGETS["prototxt"][0](path)
    with pytest.raises(torchcaffe.CaffeError):
        torchcaffe.load(path)
