"""Measures each GPU target against torch.nn with the same settings, on one device.

Usage: python -m benchmarks.gpu [--device cuda] [--toy] [PART ...]
The parts are training, small, inference and feed; and, only if it is named, compiled.
`--toy` shrinks everything, to show on a CPU that this runs. Only feed needs more than the core
packages. The exit status is 1 if a result is wrong or a row fails, but not for a missed target.
"""

import argparse
import gc
import statistics
import sys
import traceback
from functools import partial
from importlib.util import find_spec

import torch

import torchcaffe
from caffe import NetSpec
from caffe import layers as L
from caffe import params as P
from torchcaffe.core.devices import time_when_idle
from torchcaffe.core.precision import exact
from torchcaffe.formats import parse_definition, schema

from .architectures import SIDES, definition, googlenet, resnet_50, squeezenet_1_1
from .peer import LEARNING_RATE, in_torch_nn, training_step

WARM_UP = 5  # steps, within which Solver captures and checks its graph
TURNS, TURN_SECONDS = 7, 0.2
TOY_SIDE = 64


def lenet():
    conv = partial(L.Convolution, kernel_size=5, weight_filler={"type": "xavier"})
    pool = partial(L.Pooling, kernel_size=2, stride=2)

    def body(x):
        x = pool(conv(pool(conv(x, num_output=20)), num_output=50))
        return L.ReLU(_dense(x, 500), in_place=True)

    return _classifier("LeNet", body, [64, 1, 28, 28])


def cifar10_quick():
    conv = partial(L.Convolution, kernel_size=5, pad=2, weight_filler={"type": "xavier"})
    pool, relu = partial(L.Pooling, kernel_size=3, stride=2), partial(L.ReLU, in_place=True)

    def body(x):
        x = relu(pool(conv(x, num_output=32)))
        for width in (32, 64):
            x = pool(relu(conv(x, num_output=width)), pool=P.Pooling.AVE)
        return _dense(x, 64)

    return _classifier("CIFAR-10 quick", body, [100, 3, 32, 32])


def _dense(x, outputs):
    return L.InnerProduct(x, num_output=outputs, weight_filler={"type": "xavier"})


def _classifier(name, body, shape):
    net = NetSpec()
    net.data, net.label = (L.Input(shape={"dim": sizes}) for sizes in (shape, shape[:1]))
    net.loss = L.SoftmaxWithLoss(_dense(body(net.data), 10), net.label)
    return parse_definition(str(net.to_proto()), name)


def load(net, batch, device, phase):
    return _with_statistics(
        torchcaffe.load(definition(net, batch, phase == "train"), phase=phase, device=device)
    )


def _with_statistics(model):
    for name, statistic in model.named_buffers():
        statistic.fill_(0 if name.endswith("mean_sum") else 1)
    return model


def race(title, runners, targets, args, tolerance):
    """Print each runner's speed over the first's, once their first results agree."""
    results = {}
    for name, run in runners.items():
        result = run()
        result = next(iter(result.values())) if isinstance(result, dict) else result
        results[name] = result.detach().float().clone()
    want = results["torch.nn"]
    for name, result in results.items():
        if not (error := (result - want).abs().max() / want.abs().max()) <= tolerance:
            raise AssertionError(f"{title}: {name} is {error:.1e} from torch.nn")

    def seconds(run, calls):
        """The device is waited for only at the end, as it is in training."""
        start = time_when_idle(args.device)
        for _ in range(calls):
            run()
        return (time_when_idle(args.device) - start) / calls

    calls = dict.fromkeys(runners, 1)
    for name, run in {} if args.toy else runners.items():
        seconds(run, WARM_UP)
        calls[name] = max(3, round(TURN_SECONDS / seconds(run, 3)))
    turns = [
        {name: seconds(run, calls[name]) for name, run in runners.items()}
        for _ in range(1 if args.toy else TURNS)
    ]
    medians = {name: 1000 * statistics.median(turn[name] for turn in turns) for name in runners}
    peer = medians["torch.nn"]
    for name, target in targets.items():
        report(
            f"{title}, {name}",
            f"{medians[name]:.3f} ms",
            f"{peer:.3f} ms",
            peer / medians[name],
            target,
        )


def report(title, ours, theirs, ratio, target):
    verdict = f"{target:g}x, {'met' if ratio >= target else 'MISSED'}" if target else ""
    print(f"| {title} | {ours} | {theirs} | {ratio:.2f}x | {verdict} |", flush=True)


def solver_of(net, model, data, label, precision):
    """With the settings of `training_step`, and the model's weights."""
    message = schema.text().SolverParameter(
        net_param=net.message,
        lr_policy="fixed",
        base_lr=LEARNING_RATE,
        momentum=0.9,
        weight_decay=5e-4,
    )
    solver = torchcaffe.Solver(
        message, device=data.device, precision=precision, input_shapes=model.input_shapes
    )
    for name, blobs in solver.net.params.items():
        for blob, values in zip(blobs, getattr(model, name).state_dict().values(), strict=True):
            blob.data = values.reshape(blob.shape)
    solver.net.blobs["data"].data, solver.net.blobs["label"].data = data, label
    return solver


def training(net, precision, targets, args, shapes=None):
    model = torchcaffe.load(net, phase="train", device=args.device, input_shapes=shapes)
    model = _with_statistics(model)
    data = torch.rand(model.input_shapes["data"], device=args.device)
    label = torch.randint(10, data.shape[:1], device=args.device)
    solver, mixed = solver_of(net, model, data, label, precision), precision == "bf16"
    layout = torch.channels_last if mixed else torch.contiguous_format
    models = {"torch.nn": in_torch_nn(model).to(memory_format=layout), "load": model}
    for module in models.values() if mixed else ():
        module.forward = torch.autocast(args.device.type, torch.bfloat16)(module.forward)
    data = data.contiguous(memory_format=layout)
    runners = {
        name: training_step(module, data, label)
        for name, module in models.items()
        if name in ("torch.nn", *targets)
    }
    runners["Solver"] = lambda: solver.step(1) or solver.net.loss
    title = f"{net.source}, training at batch {len(data)} in {precision}"
    race(title, runners, targets, args, 5e-2 if mixed else 1e-3)
    if args.device.type == "cuda" and not args.toy and not solver.is_replaying:
        raise AssertionError(f"{title}: Solver ran without a CUDA graph")


@torch.no_grad()
def inference(net, args, compiled=False):
    model = load(net, 1, args.device, "test")
    shape = (1, 3, TOY_SIDE, TOY_SIDE) if args.toy else model.input_shapes["data"]
    x = torch.rand(shape, device=args.device)
    name = "optimize(compile=True)" if compiled else "optimize"
    models = {"torch.nn": in_torch_nn(model), name: torchcaffe.optimize(model, compile=compiled)}
    runners = {name: partial(module, x) for name, module in models.items()}
    race(f"{net.__name__}, batch 1", runners, {name: 0 if compiled else 2}, args, 1e-4)


def feed(args):
    if missing := [name for name in ("cv2", "lmdb") if not find_spec(name)]:
        return print(f"| Images a second | needs {' and '.join(missing)} | | | |")
    from .feed import images_a_second

    rates = images_a_second(args.device, *((1, 1) if args.toy else ()))
    ours, theirs = rates["torchcaffe"], rates["DataLoader"]
    title = "Images a second from an LMDB of JPEGs, against a DataLoader"
    return report(title, f"{ours:.0f}", f"{theirs:.0f}", ours / theirs, 1)


def rows(args):
    """For each part, a function for each of its rows."""
    toy = {"data": (2, 3, TOY_SIDE, TOY_SIDE), "label": (2,)} if args.toy else None
    large = [definition(net, 64, training=True) for net in (resnet_50, googlenet)]
    scored = [squeezenet_1_1] if args.toy else SIDES
    return {
        "training": [
            partial(training, net, precision, {"load": 0.95, "Solver": 1}, args, toy)
            for net in large
            for precision in ("fp32", "bf16")
        ],
        "small": [
            partial(training, net(), "fp32", {"Solver": 2}, args) for net in (lenet, cifar10_quick)
        ],
        "inference": [partial(inference, net, args) for net in scored],
        "feed": [partial(feed, args)],
        "compiled": [partial(inference, net, args, compiled=True) for net in scored],
    }


def main(words=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["training", "small", "inference", "feed"])
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--toy", action="store_true")
    args = parser.parse_args(words)
    parts, failed = rows(args), False
    if unknown := set(args.parts) - set(parts):
        parser.error(f"there is no part {min(unknown)!r}; the parts are {', '.join(parts)}")
    print("| Figure | Ours | Peer | Speed | Target |\n|---|---|---|---|---|")
    with exact(args.device):  # the peer computes in full float32 too
        for row in (row for part in args.parts for row in parts[part]):
            try:
                row()
            except Exception:  # time on a GPU is scarce, so the other rows go on
                traceback.print_exc()
                failed = True
            gc.collect()
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
