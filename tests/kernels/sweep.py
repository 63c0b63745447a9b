"""Random shapes through the kernels that are picked by shape. See scripts/sweep-kernels."""

import copy
import ctypes.util
import itertools
import os
import random
import subprocess
import sys

import torch

import torchcaffe

from ..support.nets import FORCE, define, inputs, layer

SETUPS = list(itertools.product(["AVX2", "ALL"], [1, 2]))
FEW = [1, 2, 3, 3, 4, 5, 7, 8, 12, 15, 16, 17, 32, 48]


def convolution(pick, shape):
    axes = len(shape) - 2
    group = pick([1, 1, 1, shape[1]])
    settings = f"num_output: {group * pick(FEW if group == 1 else [1, 1, 2])} group: {group}"
    size = pick([1, 1, 1, 2, 3, 3, 5])
    if size > min(shape[2:]):
        size = 1
    for _ in range(pick([1, 1, axes])):
        settings += (
            f" kernel_size: {size} stride: {pick([1, 2, 2, 3])} pad: {pick([0, 0, size // 2, 1])}"
        )
    dilation = pick([1, 1, 1, 2]) if 2 * size <= min(shape[2:]) else 1
    block = f"convolution_param {{ {settings} dilation: {dilation} bias_term: {pick([0, 1])} }}"
    return layer(pick(["Convolution"] * 4 + ["Deconvolution"]), "x", "a", block)


def random_net(seed):
    """A product and what may be fused with it, then one of the other layers that have kernels."""
    pick = random.Random(seed).choice
    axes = pick([2] * 8 + [1, 3])
    sizes = [1, 3, 7, 14, 29, 56, 113, 224] if axes < 3 else [3, 8, 15, 24]
    shape = (pick([1, 1, 2, 5]), pick(FEW), *(pick(sizes) for _ in range(axes)))
    if shape[1] * shape[-1] * shape[-2] > 2**18:
        shape = (shape[0], 3, *shape[2:])
    first = convolution(pick, shape)
    if seed % 10 == 5:  # where oneDNN's weight gradient is known to overrun its buffer
        shape, axes = (pick([1, 2]), pick(FEW[:7]), 224, 224), 2
        block = f"convolution_param {{ num_output: {pick(FEW)} kernel_size: 1 stride: 2 }}"
        first = layer("Convolution", "x", "a", block)
    parts = [FORCE, inputs(x=shape), first]
    if pick([0, 0, 1]):
        parts += [first.replace('"a"', '"b"'), layer("Eltwise", "a b", "s")]
    top = "s" if len(parts) > 3 else "a"
    window = f"kernel_size: 3 stride: {pick([1, 2])} pad: 1"
    planar = [("Pooling", f"pooling_param {{ pool: {how} {window} }}") for how in ("AVE", "MAX")]
    kind, settings = pick(
        [
            *[("Power", "")] * 3,
            ("ReLU", ""),
            ("BatchNorm", "phase: TRAIN batch_norm_param { eps: 1 }"),
            ("InnerProduct", "inner_product_param { num_output: 5 }"),
            *([*planar, ("LRN", "")] if axes == 2 else []),
        ]
    )
    if kind == "BatchNorm" and shape[0] * shape[-1] * shape[-2] > 2**15:
        kind, settings = "Power", ""  # the weights' diffs would be long float32 sums that cancel
    return "".join([*parts, layer(kind, top, "y", settings)]), shape


def results(model, x, second):
    x = x.clone().requires_grad_()
    y, leaves = model(x), [x, *model.parameters()]
    g = torch.arange(y.numel()).view(y.shape).remainder(5).sub(1).to(y)
    grads = torch.autograd.grad(y, leaves, g, create_graph=second)
    if second:
        grads += torch.autograd.grad((grads[0] * x).sum(), model.a.weight)
    return [y, *grads]


def check(seed):
    text, shape = random_net(seed)
    try:
        model = torchcaffe.load(define(text))
    except torchcaffe.ShapeError:  # a deconvolution's padding is too large
        return
    # Small whole numbers, so that rounding decides no maximum and no ReLU.
    torch.manual_seed(seed)
    x = torch.randint(-3, 4, shape).float()
    for param in model.parameters():
        param.data.random_(-2, 3)
    if not model(x).numel():
        return
    if seed % 2 and len(shape) > 3:
        x = x.to(memory_format=torch.channels_last if len(shape) == 4 else torch.channels_last_3d)
    want = results(copy.deepcopy(model).double(), x.double().contiguous(), seed % 4 == 0)
    pairs = [*zip(results(model, x, seed % 4 == 0), want, strict=True)]
    with torch.no_grad():
        pairs += [(model(x), want[0]), (torchcaffe.optimize(model)(x), want[0])]
    if seed % 8 == 1:
        with torch.autocast("cpu"):
            assert all(y.isfinite().all() for y in results(model, x, False)), text
    largest = max(3, *(float(y.detach().abs().max()) for y in want))  # the inputs reach 3
    for index, (got, right) in enumerate(pairs):
        assert (got - right).abs().max() <= 1e-4 * largest, f"result {index} of seed {seed}\n{text}"


def sweep(seeds, isa, threads):
    """In a process of its own, which a fault may abort."""
    env = {"MALLOC_CHECK_": "3", "ONEDNN_MAX_CPU_ISA": isa, "OMP_NUM_THREADS": str(threads)}
    # Since glibc 2.34, the checks are in a library of their own.
    env["LD_PRELOAD"] = ctypes.util.find_library("c_malloc_debug") or ""
    env["OMP_WAIT_POLICY"] = "PASSIVE"
    code = f"from {__spec__.name} import check\n"
    code += f"for seed in {seeds}: print(seed, flush=True); check(seed)"
    command = [sys.executable, "-W", "ignore", "-c", code]
    done = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
    last = done.stdout.split()[-1:]
    assert not done.returncode, f"{isa}, {threads} thread(s), seed {last}: {done.stderr[-2000:]}"


if __name__ == "__main__":
    for isa, threads in SETUPS:
        sweep(range(int(sys.argv[1])), isa, threads)
        print(f"{isa}, {threads} thread(s): {sys.argv[1]} nets are right", flush=True)
