"""A loaded net as one would write it in torch.nn, for the layers of the benchmark's nets."""

import torch
import torch.nn.functional as F
from torch import nn

from torchcaffe.layers.stock.pooling_window import Window
from torchcaffe.runtime.net_module import program_of


class ByHand(torch.fx.GraphModule):
    """Straight-line code over torch.nn's modules, with the model's weights."""

    def __init__(self, model):
        graph, modules, makers = torch.fx.Graph(), nn.Module(), {}
        inputs = [graph.placeholder(name) for name in model.input_names]
        program = program_of(model)
        values = dict(zip(program.inputs, inputs, strict=True))
        for index, step in enumerate(program.steps):
            bottoms = tuple(values[slot] for slot in step.bottoms)
            source = getattr(model, step.key)
            if source.layer.type == "Scale":  # part of the BatchNorm2d before it
                result, norm = bottoms[0], makers[bottoms[0]]
                norm.weight.data, norm.bias.data = source.weight.clone(), source.bias.clone()
            elif source.layer.type == "Concat":
                result = graph.call_function(torch.cat, (bottoms, 1))
            elif source.layer.type == "Eltwise":
                result = graph.call_function(torch.add, bottoms)
            else:
                modules.add_module(f"layer{index}", made := _module(source))
                result = graph.call_module(f"layer{index}", bottoms)
                makers[result] = made
            values.update(dict.fromkeys(step.tops, result))
        outputs = zip(model.output_names, program.outputs, strict=True)
        graph.output({name: values[slot] for name, slot in outputs})
        super().__init__(modules, graph)
        self.loss_weights = model.loss_weights
        self.to(next(model.parameters(), torch.empty(0)).device).train(model.training)


def training_step(model, data, label):
    """A function that does one step of SGD, and returns the outputs by name."""
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9, weight_decay=5e-4)
    weights = model.loss_weights

    def step():
        optimizer.zero_grad()
        results = model(data, label)
        results = results if isinstance(results, dict) else dict.fromkeys(weights, results)
        sum(weight * results[name] for name, weight in weights.items()).backward()
        optimizer.step()
        return results

    return step


class _Linear(nn.Linear):
    def forward(self, x):
        return super().forward(x.flatten(1))


class _CrossEntropy(nn.Module):
    def forward(self, scores, labels):
        return F.cross_entropy(scores.flatten(1), labels.flatten().long())


def _module(source):
    layer = source.layer
    match layer.type:
        case "Convolution":
            sizes = layer.channels, layer.num_output, *layer.geometry
            made = nn.Conv2d(*sizes, layer.group, layer.bias_term)
            made.load_state_dict(source.state_dict())
        case "InnerProduct":
            made = _Linear(layer.features, layer.num_output)
            made.load_state_dict(source.state_dict())
        case "BatchNorm":
            made = nn.BatchNorm2d(layer.channels, layer.eps)
            made.running_mean = source.mean_sum / source.weight_sum
            made.running_var = source.variance_sum / source.weight_sum
        case "Pooling":
            made = _pooling(layer.pool, layer.window)
        case "PReLU":
            made = nn.PReLU(source.weight.numel())
            made.load_state_dict(source.state_dict())
        case "LRN":
            made = nn.LocalResponseNorm(layer.local_size, layer.alpha, layer.beta, layer.k)
        case "Dropout":
            made = nn.Dropout(layer.dropout_ratio)
        case other:
            simple = {"ReLU": nn.ReLU(inplace=True), "TanH": nn.Tanh(), "Softmax": nn.Softmax(1)}
            made = (simple | {"SoftmaxWithLoss": _CrossEntropy()})[other]
    return made


def _pooling(method, window: Window | None):
    if window is None:
        return nn.AdaptiveAvgPool2d(1)
    kind = nn.MaxPool2d if method == "MAX" else nn.AvgPool2d
    return kind(window.kernel, window.stride, window.pad, ceil_mode=window.round_up)
