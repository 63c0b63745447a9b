"""The stock forms of SSD's layers: called, scripted, traced and exported."""

import numpy as np
import pytest
import torch

import torchcaffe

from ...support import ssd_loops
from ...support.nets import define, inputs, layer
from ...support.reference import FULL, full_only
from ...support.ssd_nets import detection_net, random_detection, random_relative
from .test_ssd_layers import assert_near, prior_net

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script.* is deprecated")
SEEDS = range(300 if FULL else 20)


def form_of(text):
    """The loaded net, and the stock form of its last layer."""
    model = torchcaffe.load(define(text))
    last = list(model.children())[-1]
    return model, last.layer.as_torch(list(model.input_shapes.values()), *last.parameters())


def as_tensors(given):
    return [torch.tensor(values) for values in given.values()]


class Calls(torch.nn.Module):
    def __init__(self, form):
        super().__init__()
        self.form = form

    def forward(self, bottoms):
        return self.form(*(bottoms[index] for index in range(self.count)))


def traced(form, count):
    caller = Calls(form)
    caller.count = count
    graph = torch.fx.symbolic_trace(caller)
    return lambda *bottoms: graph(bottoms)


@pytest.mark.parametrize("seed", SEEDS)
def test_detections_follow_the_loop(seed):
    for given, settings in (random_detection(seed, ties=seed % 2), random_relative(seed)):
        _, form = form_of(detection_net(given, settings))
        assert_near(form(*as_tensors(given)), ssd_loops.detections(**given, **settings))


def opencvs(seed):
    given, settings = random_detection(seed, ties=True)
    settings |= {"clip": seed % 3 > 0, "code_type": "CENTER_SIZE" if seed % 2 else "CORNER"}
    if seed % 4:
        settings["normalized_bbox"] = False
        given["priors"][:, 0] *= 4
        given["image"] = np.zeros((1, 1, 3, 4), "f")
    return given, settings


@pytest.mark.parametrize("seed", SEEDS)
def test_opencvs_modes_and_values_that_are_not_finite(seed):
    given, settings = opencvs(seed)
    if seed % 2:
        given["conf"].flat[::7], given["loc"].flat[::11], given["loc"].flat[::13] = (
            np.nan,
            np.nan,
            1e4,
        )
    model, form = form_of(detection_net(given, settings))
    got, want = form(*as_tensors(given)), model(*as_tensors(given))
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("limits", [{"keep_top_k": 0}, {"nms_param": {"top_k": 0}}])
def test_a_limit_of_0_leaves_the_stand_in_rows(limits):
    given, settings = random_detection(0)
    _, form = form_of(detection_net(given, settings | limits))
    assert form(*as_tensors(given)).tolist() == [[[[i, *[-1] * 6] for i in range(3)]]]


def examples():
    """Nets of one layer, each with a function from a batch and a size to its bottoms."""

    def maps(batch, size):
        return [torch.randn(batch, 3, size, size + 1), torch.randn(batch, 3, 9 * size, 7 * size)]

    def heads(batch, size):
        low = torch.rand(size * 9, 2) / 2
        priors = torch.stack([torch.cat([low, low + 0.4], 1), torch.full((size * 9, 4), 0.1)])
        loc, conf = torch.randn(batch, size * 36), torch.rand(batch, size * 27)
        return [
            loc,
            conf * (size != 5),
            priors.reshape(1, 2, -1),
            conf[:, : size * 18],
            loc.flip(1),
        ]

    for settings in (
        {"min_size": 8},
        {"min_size": 32, "layout": "FACEBOXES", "step": 4, "img_size": 9},
    ):
        yield prior_net(settings)[0], maps
    filler = "scale_filler { type: 'uniform' }"
    norm = f"norm_param {{ across_spatial: false channel_shared: false {filler} }}"
    yield inputs(x=(2, 3, 4, 5)) + layer("Normalize", settings=norm), lambda *n: maps(*n)[:1]
    given = dict(zip("abcde", heads(2, 2), strict=True))
    settings = {"num_classes": 3, "confidence_threshold": 0.2, "keep_top_k": 9}
    yield (
        detection_net(
            given, settings | {"nms_param": {"top_k": 20, "nms_threshold": 0.7, "eta": 0.9}}
        ),
        heads,
    )


@pytest.mark.parametrize("index", range(4))
@pytest.mark.slow
def test_forms_script_trace_and_export_for_any_size(index):
    text, make = list(examples())[index]
    model, form = form_of(text)
    sample = tuple(bottom.contiguous() for bottom in make(2, 4))
    ways = [form, torch.jit.script(form), traced(form, len(sample))]
    if FULL:
        free = [[torch.export.Dim.AUTO] * bottom.dim() for bottom in sample]
        ways.append(torch.export.export(form, sample, dynamic_shapes=free).module())
    for batch, size in [(2, 4), (3, 2), (1, 7), (2, 5)]:
        bottoms = make(batch, size)
        for way in ways:
            torch.testing.assert_close(way(*bottoms), model(*bottoms))


def test_permute():
    text = inputs(x=(1, 2, 3)) + layer("Permute", settings="permute_param { order: 2 }")
    x = torch.randn(4, 5, 6)
    assert_near(form_of(text)[1](x), x.numpy().transpose(2, 0, 1), 0)


@pytest.mark.slow
@full_only
def test_suppression_exports_as_a_loop():
    given, settings = random_detection(4, ties=True)
    _, form = form_of(detection_net(given, settings))
    exported = torch.export.export(form, tuple(map(torch.zeros_like, as_tensors(given)))).module()
    assert_near(exported(*as_tensors(given)), ssd_loops.detections(**given, **settings))
