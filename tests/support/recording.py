"""Replays what real Caffe recorded, on Net and on the module."""

import warnings
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch

import torchcaffe
from torchcaffe.module import LayerModule

CASES = Path(__file__).parents[1] / "cases"
CASE_NAMES = sorted(f"{path.parent.name}/{path.stem}" for path in CASES.glob("*/*.prototxt"))
# In-place layers make Caffe's gradient false in these.
FALSE_IN_PLACE = {
    f"inplace/{name}"
    for name in (
        "bnll",
        "mvn_then_relu",
        "relu_slope_below_zero",
        "tanh_then_bias",
        "through_reshape",
    )
}
IGNORE_FALSE_GRADIENTS = "ignore:.*not the true derivative"


def assert_close(got, want, label=""):
    """Element by element, as the cases ask."""
    got = got.numpy(force=True) if isinstance(got, torch.Tensor) else np.asarray(got)
    assert got.shape == np.shape(want), label
    np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5, err_msg=label)


def relative_error(got, want):
    """The largest difference, over the largest value."""
    got = got.numpy(force=True) if isinstance(got, torch.Tensor) else np.asarray(got)
    assert got.shape == want.shape
    assert np.isfinite(want).all()
    return float(np.abs(got - want).max(initial=0) / (np.abs(want).max(initial=0) or 1))


def in_channels_last(function):
    """The function, given its pictures in that layout, and sent their gradients in it."""

    def moved(x):
        return x.to(memory_format=torch.channels_last) if x.dim() == 4 else x

    def call(*inputs):
        results = function(*map(moved, inputs))
        for y in results.values() if isinstance(results, dict) else [results]:
            if y.requires_grad:
                y.register_hook(moved)
        return results

    return call


class Recording:
    def __init__(self, prototxt, path, check=assert_close):
        self.prototxt, self.check = prototxt, check
        self.arrays = defaultdict(dict)
        with np.load(path) as archive:
            self.phase, self.backward = int(archive["phase"]), bool(archive["backward"])
            for key in archive.files:
                kind, _, name = key.partition("/")
                self.arrays[kind][name] = archive[key]

    @classmethod
    def of_case(cls, name):
        return cls(CASES / f"{name}.prototxt", CASES / f"{name}.npz")

    def _params(self, kind):
        for key, value in self.arrays[kind].items():
            layer, _, index = key.rpartition("/")
            yield layer, int(index), value

    def _build(self, driver, **options):
        with warnings.catch_warnings():  # some nets are about what we warn of
            warnings.simplefilter("ignore", torchcaffe.CaffeWarning)
            return driver(self.prototxt, phase=self.phase, **options)

    def net(self, **options):
        net = self._build(torchcaffe.Net, **options)
        for layer, index, value in self._params("param"):
            net.params[layer][index].data = value
        return net

    def replay_net(self, device="cpu", pinned=False):
        """With `pinned`, every blob is read first, so that results are copied into its buffer."""
        net = self.net(device=device)
        for blob in net.blobs.values() if pinned else ():
            blob.data, blob.diff  # noqa: B018
        net.forward(self.arrays["in"])
        assert list(net.blobs) == list(self.arrays["data"])
        if self.backward:
            net.backward(self.arrays["top_diff"])
        for name, value in self.arrays["data"].items():
            self.check(net.blobs[name].data, value, f"data of {name}")
        for name, value in reversed(self.arrays["diff"].items()):
            self.check(net.blobs[name].diff, value, f"diff of {name}")
        for kind, field in (("param_diff", "diff"), ("param_after", "data")):
            for layer, index, value in self._params(kind):
                self.check(getattr(net.params[layer][index], field), value, f"{kind} of {layer}")

    def module(self, **options):
        model = self._build(torchcaffe.load, **options)
        tensors = module_tensors(model)
        with torch.no_grad():
            for layer, index, value in self._params("param"):
                if layer in tensors:
                    tensors[layer][index].view(value.shape).copy_(torch.from_numpy(value))
        return model

    def inputs(self, model, **options):
        return [torch.tensor(self.arrays["in"][name], **options) for name in model.input_names]

    def replay_module_blobs(self, device="cpu"):
        """Ask the module for every blob."""
        model = self.module(outputs=list(self.arrays["data"]), device=device)
        with torch.no_grad():
            results = as_dict(model, model(*self.inputs(model, device=device)))
        for name, value in self.arrays["data"].items():
            self.check(results[name], value, f"data of {name}")

    def replay_stock(self, device="cpu", wrap=lambda model: model):
        """Ask `to_torch`'s module for every blob."""
        model = self.module(outputs=list(self.arrays["data"]), device=device)
        results = wrap(torchcaffe.to_torch(model))(*self.inputs(model, device=device))
        for name, value in self.arrays["data"].items():
            self.check(as_dict(model, results)[name], value, f"stock form's {name}")

    def replay_optimized(self, device="cpu", **options):
        """In TRAIN, Caffe's results are not those of eval mode, so the module stands in."""
        model = self.module(device=device)
        inputs, want = self.inputs(model, device=device), self.arrays["data"]
        results = as_dict(model, torchcaffe.optimize(model, **options)(*inputs))
        if self.phase == 0:
            want = {
                n: y.numpy(force=True) for n, y in as_dict(model, model.eval()(*inputs)).items()
            }
        for name, result in results.items():
            self.check(result, want.get(name, want.get("(automatic)")), f"optimized {name}")
        for name, given in zip(model.input_names, inputs, strict=True):
            np.testing.assert_array_equal(given.cpu(), self.arrays["in"][name])

    def replay_module(self, device="cpu", wrap=lambda model: model):
        """Check the outputs, and every gradient that Caffe's need-backward rules also ask for."""
        model = self.module(device=device).requires_grad_(True)
        inputs = self.inputs(model, device=device, requires_grad=True)
        results = as_dict(model, wrap(model)(*inputs))
        seeds = {name: self.arrays["top_diff"].get(name) for name in results}
        seeds |= model.loss_weights
        for name, result in results.items():
            self.check(
                result, self.arrays["data"].get(name, self.arrays["data"].get("(automatic)")), name
            )
        terms = [
            (results[name] * torch.tensor(seed, device=device)).sum()
            for name, seed in seeds.items()
            if seed is not None and results[name].requires_grad
        ]
        if self.backward and terms:
            sum(terms).backward()

        forced = "force_backward: true" in Path(self.prototxt).read_text()
        tensors = module_tensors(model)
        pairs = [
            (name, tensor, self.arrays["diff"].get(name))
            for name, tensor in zip(model.input_names, inputs, strict=True)
        ]
        pairs += [
            (layer, tensors[layer][i], value) for layer, i, value in self._params("param_diff")
        ]
        for name, tensor, value in pairs:
            if value is not None and (forced or value.any()):
                grad = torch.zeros_like(tensor) if tensor.grad is None else tensor.grad
                self.check(grad.reshape(value.shape), value, f"gradient of {name}")
        for layer, index, value in self._params("param_after"):
            self.check(tensors[layer][index].reshape(value.shape), value, f"{layer} afterwards")


def module_tensors(model):
    layers = [child for child in model.children() if isinstance(child, LayerModule)]
    states = {layer.name: layer.state_dict(keep_vars=True) for layer in layers}
    return {name: list(state.values()) for name, state in states.items() if state}


def as_dict(model, result):
    return result if isinstance(result, dict) else {model.output_names[0]: result}


def exported_module(program):
    """Torch 2.11 guards on a size's parity at any strided pooling, its own included."""
    return program.module(check_guards=torch.__version__ >= "2.13")
