"""The share of a detector's forward time that its fork's layers take.

Usage: python -m benchmarks.detectors DEPLOY.prototxt [HEIGHT WIDTH]

The weights are random, so every anchor passes its threshold: the worst case for proposals.
"""

import sys
import time
from collections import Counter

import torch

import torchcaffe


def seconds_by_type(prototxt: str, size: tuple[int, ...] = ()) -> Counter[str]:
    """Processor time of one pass on one thread. All of BVLC's types count as "stock"."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    net = torchcaffe.Net(prototxt)
    for name, blobs in net.params.items():
        weight = blobs[0].data
        if weight.dim() > 1:
            weight.normal_(std=0.5 * weight[0].numel() ** -0.5)
        elif net.layer_dict[name].type == "BatchNorm":
            blobs[1].data.fill_(1)
            blobs[2].data.fill_(1)
    picture = torch.randn(1, 3, *(size or net.blobs["data"].shape[2:]))
    given = {"data": picture}
    if "im_info" in net.inputs:
        given["im_info"] = torch.tensor([[*picture.shape[2:], 1.0]])
    for name, values in given.items():
        net.blobs[name].reshape(*values.shape)
        net.blobs[name].data.copy_(values)
    kinds, seconds = torchcaffe.layer_types(), Counter[str]()
    for name, layer in net.layer_dict.items():
        start = time.process_time()
        net.forward(start=name, end=name)
        is_stock = layer.type in kinds and kinds[layer.type].comes_from == "stock"
        seconds["stock" if is_stock else layer.type] += time.process_time() - start  # type: ignore[assignment]
    return seconds


if __name__ == "__main__":
    times = seconds_by_type(sys.argv[1], tuple(map(int, sys.argv[2:])))
    for kind, spent in times.most_common():
        print(f"{kind:20} {spent:7.3f} s {spent / times.total():6.1%}")
