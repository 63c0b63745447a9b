"""The same script, under real Caffe and under ours."""

import pickle

import numpy as np
import pytest

from torchcaffe.formats import schema

from ..support import pycaffe_topics
from ..support.recording import assert_close
from ..support.reference import needs_caffe, run_caffe_python

pytestmark = [
    pytest.mark.slow,
    needs_caffe,
    pytest.mark.filterwarnings("ignore:Bi-quadratic", "ignore:Palette"),
]


@pytest.fixture(scope="module")
def theirs(folder):
    run_caffe_python(pycaffe_topics.__file__, folder)
    return pickle.loads((folder / "seen.pickle").read_bytes())


def is_masters(name):
    message, _, member = name.partition(".")
    known = schema.bvlc().NetParameter.DESCRIPTOR.file.message_types_by_name.get(message)
    return known and member in (*known.fields_by_name, *known.enum_values_by_name)


def assert_same(got, want, label):
    if isinstance(want, dict):
        assert got.keys() == want.keys(), label
        for key in want:
            assert_same(got[key], want[key], f"{label}: {key}")
    elif isinstance(want, list | tuple):
        assert type(got) is type(want) and len(got) == len(want), label
        for index, pair in enumerate(zip(got, want, strict=True)):
            assert_same(*pair, f"{label} [{index}]")
    elif isinstance(want, np.ndarray):
        assert got.dtype == want.dtype, label
        assert_close(got, want, label)
    else:
        assert got == want, label


@pytest.mark.parametrize("topic", pycaffe_topics.TOPICS)
def test_topic(topic, folder, theirs):
    pytest.importorskip("skimage", reason="needs the pycaffe extra")
    assert_same(pycaffe_topics.TOPICS[topic](folder), theirs[topic], topic)


def test_the_schema_is_that_of_1_0_with_what_master_and_the_forks_add(theirs):
    ours = pycaffe_topics.schema()
    assert {name: ours.get(name) for name in theirs["schema"]} == theirs["schema"]
    added = {name.removeprefix("caffe.") for name in ours.keys() - theirs["schema"].keys()}
    assert set(filter(is_masters, added)) == {
        *("ClipParameter.min", "ClipParameter.max", "LayerParameter.clip_param"),
        *("SwishParameter.beta", "LayerParameter.swish_param", "SolverParameter.weights"),
        *("PoolingParameter.round_mode", "PoolingParameter.CEIL", "PoolingParameter.FLOOR"),
    }
