"""MultiBoxLoss at SSD300's sizes: its share of a training step, and how its time grows.

python -m benchmarks.multibox [DEVICE]
"""

import sys
import time

import torch

import torchcaffe
from caffe import NetSpec
from caffe import layers as L
from caffe.model_libs import ConvBNLayer, CreateMultiBoxHead, VGGNetBody
from torchcaffe.formats import parse_definition

BATCH, CLASSES, TRUTHS = 32, 21, 4
HEADS = ["mbox_loc", "mbox_conf", "mbox_priorbox"]
GROWN = {
    "4 times the priors": {"copies": 4},
    "4 times the truths": {"truths": 4 * TRUTHS},
    "16 times the truths": {"truths": 16 * TRUTHS},
    "4 times the classes": {"classes": 4 * CLASSES},
}


def ssd300(device):
    """The net as far as its heads."""
    net = NetSpec()
    net.data = L.Input(shape={"dim": [1, 3, 300, 300]})
    VGGNetBody(net, "data", fully_conv=True, reduced=True, dilated=True, dropout=False)
    sources = ["conv4_3", "fc7"]
    for number, width, stride in ((6, 256, 2), (7, 128, 2), (8, 128, 1), (9, 128, 1)):
        narrow, wide = f"conv{number}_1", f"conv{number}_2"
        ConvBNLayer(net, sources[-1], narrow, False, True, width, 1, 0, 1)
        ConvBNLayer(net, narrow, wide, False, True, 2 * width, 3, stride - 1, stride)
        sources.append(wide)
    sizes = [30, 60, 111, 162, 213, 264, 315]
    CreateMultiBoxHead(
        net,
        num_classes=CLASSES,
        from_layers=sources,
        normalizations=[20, -1, -1, -1, -1, -1],
        use_batchnorm=False,
        min_sizes=sizes[:-1],
        max_sizes=sizes[1:],
        aspect_ratios=[[2], [2, 3], [2, 3], [2, 3], [2], [2]],
        prior_variance=[0.1, 0.1, 0.2, 0.2],
        clip=False,
        kernel_size=3,
        pad=1,
    )
    return torchcaffe.load(parse_definition(str(net.to_proto())), outputs=HEADS, device=device)


def _best(work, device, turns):
    """On the CPU this is the processor time of one thread."""
    clock, times = time.process_time if device.type == "cpu" else time.perf_counter, []
    for _ in range(turns + 1):  # the first warms up
        start = clock()
        work()
        if device.type != "cpu":
            torch.accelerator.synchronize()
        times.append(clock() - start)
    return min(times[1:])


def _truth_rows(each, classes):
    rows, low = torch.zeros(BATCH * each, 8), torch.rand(BATCH * each, 2) * 0.7
    rows[:, 0] = torch.arange(len(rows)) // each
    rows[:, 1] = torch.randint(1, classes, (len(rows),))
    rows[:, 3:7] = torch.cat([low, (low + 0.05 + torch.rand_like(low) * 0.6).clamp(max=1)], 1)
    return rows[None, None]


def loss_seconds(priors, classes=CLASSES, truths=TRUTHS, copies=1):
    """Forward and backward, with `truths` in each image and `copies` of the priors."""
    torch.manual_seed(0)
    priors = priors.repeat(1, 1, copies)
    given = {
        "loc": torch.randn(BATCH, priors.shape[2]),
        "conf": torch.randn(BATCH, priors.shape[2] // 4 * classes),
        "priors": priors,
        "truths": _truth_rows(truths, classes),
    }
    text = "".join(f'input: "{k}" input_shape {{ dim: {list(x.shape)} }}' for k, x in given.items())
    text += f"""force_backward: true
    layer {{ name: "loss" type: "MultiBoxLoss" bottom: {list(given)} top: "loss"
             multibox_loss_param {{ num_classes: {classes} code_type: CENTER_SIZE }} }}"""
    net = torchcaffe.Net(parse_definition(text), device=priors.device)
    net.forward(given)
    return _best(lambda: (net.forward(), net.backward()), priors.device, 3)


def net_seconds(model, device):
    """Forward and backward of a batch. The CPU takes minutes for one, so it times one image."""
    images = torch.randn(1 if device.type == "cpu" else BATCH, 3, 300, 300, device=device)

    def step():
        heads = list(model(images).values())[:2]
        torch.autograd.backward(heads, [torch.ones_like(head) for head in heads])

    return _best(step, device, 1) * BATCH / len(images)


def main(device="cpu"):
    torch.set_num_threads(1)
    device = torch.device(device)
    model = ssd300(device)
    with torch.no_grad():
        priors = model(torch.zeros(1, 3, 300, 300, device=device))["mbox_priorbox"]
    loss = loss_seconds(priors)
    share = loss / (loss + net_seconds(model, device))
    sizes = f"Batch {BATCH}, {priors.shape[2] // 4:,} priors, {CLASSES} classes, {TRUTHS} truths"
    print("| MultiBoxLoss, forward and backward | ms | That is |\n|---|---|---|")
    print(f"| {sizes} an image | {1000 * loss:.1f} | {share:.2%} of SSD300's step |")
    for name, changes in GROWN.items():
        seconds = loss_seconds(priors, **changes)
        print(f"| {name} | {1000 * seconds:.1f} | {seconds / loss:.1f} times the first |")


if __name__ == "__main__":
    main(*sys.argv[1:])
