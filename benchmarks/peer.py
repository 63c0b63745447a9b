"""A loaded net as one would write and train it in torch.nn."""

import torch
import torch.nn.functional as F
from torch import nn

import torchcaffe
from torchcaffe.layers.plain.losses import SoftmaxLoss

# Runners must agree after one update. At ten times this rate, rounding alone moves ResNet-50's
# next loss by 2e-4, in Caffe too.
LEARNING_RATE = 1e-5


def in_torch_nn(model):
    """Its stock form, with ReLU in place and torch's own loss, which the benchmarks' nets allow."""
    plain = torchcaffe.to_torch(model)
    for name, child in list(plain.named_children()):
        if isinstance(child, nn.ReLU):
            child.inplace = True
        elif isinstance(child, SoftmaxLoss):
            setattr(plain, name, _CrossEntropy())
    return plain


def training_step(model, data, label):
    """A function that does one step of SGD, and returns the outputs by name."""
    settings = {"lr": LEARNING_RATE, "momentum": 0.9, "weight_decay": 5e-4}
    optimizer = torch.optim.SGD(model.parameters(), foreach=not data.is_cpu, **settings)
    weights = model.loss_weights

    def step():
        optimizer.zero_grad()
        results = model(data, label)
        results = results if isinstance(results, dict) else dict.fromkeys(weights, results)
        sum(weight * results[name] for name, weight in weights.items()).backward()
        optimizer.step()
        return results

    return step


class _CrossEntropy(nn.Module):
    def forward(self, scores, labels):
        return F.cross_entropy(scores.flatten(1), labels.flatten().long())
