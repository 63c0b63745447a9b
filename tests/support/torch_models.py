"""Well-known architectures, and a wrapper for functions, as plain torch modules."""

import torch
import torch.nn.functional as F
from torch import nn


class Calls(nn.Module):
    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, x):
        return self.function(self, x)


def unit(inputs, outputs, kernel=1, stride=1, groups=1, activation=nn.ReLU, eps=1e-5):
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    after = [activation(inplace=True)] if activation else []
    return nn.Sequential(conv, nn.BatchNorm2d(outputs, eps), *after)


class BasicBlock(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.first = unit(inputs, outputs, 3, stride)
        self.second = unit(outputs, outputs, 3, activation=None)
        self.shortcut = (
            unit(inputs, outputs, 1, stride, activation=None) if stride > 1 else nn.Identity()
        )

    def forward(self, x):
        y = self.second(self.first(x))
        y += self.shortcut(x)
        return F.relu(y, inplace=True)


def head(features, *middle):
    return (
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        *middle,
        nn.Dropout(0.2),
        nn.Linear(features, 1000),
    )


def resnet18():
    blocks, width = [], 64
    for outputs in (64, 128, 256, 512):
        blocks += [BasicBlock(width, outputs, outputs // width), BasicBlock(outputs, outputs, 1)]
        width = outputs
    return nn.Sequential(unit(3, 64, 7, 2), nn.MaxPool2d(3, 2, 1), *blocks, *head(512))


class SqueezeExcite(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.squeeze, self.excite = nn.Conv2d(width, width // 4, 1), nn.Conv2d(width // 4, width, 1)

    def forward(self, x):
        return F.hardsigmoid(self.excite(self.squeeze(x.mean((2, 3), keepdim=True)).relu())) * x


class InvertedResidual(nn.Module):
    def __init__(self, inputs, hidden, outputs, kernel, stride, activation, gated=False, eps=1e-5):
        super().__init__()
        self.adds = stride == 1 and inputs == outputs
        self.body = nn.Sequential(
            *([unit(inputs, hidden, activation=activation, eps=eps)] if hidden != inputs else []),
            unit(hidden, hidden, kernel, stride, hidden, activation, eps),
            *([SqueezeExcite(hidden)] if gated else []),
            unit(hidden, outputs, activation=None, eps=eps),
        )

    def forward(self, x):
        return x + self.body(x) if self.adds else self.body(x)


def mobilenet_v2():
    stages = [
        (1, 16, 1, 1),
        (6, 24, 2, 2),
        (6, 32, 3, 2),
        (6, 64, 4, 2),
        (6, 96, 3, 1),
        (6, 160, 3, 2),
        (6, 320, 1, 1),
    ]
    layers, width = [unit(3, 32, 3, 2, activation=nn.ReLU6)], 32
    for expansion, outputs, repeats, stride in stages:
        for index in range(repeats):
            layers.append(
                InvertedResidual(
                    width, width * expansion, outputs, 3, 1 if index else stride, nn.ReLU6
                )
            )
            width = outputs
    return nn.Sequential(*layers, unit(320, 1280, activation=nn.ReLU6), *head(1280))


def mobilenet_v3_small():
    rows = [
        (16, 16, 3, 2),
        (72, 24, 3, 2),
        (88, 24, 3, 1),
        (96, 40, 5, 2),
        (240, 40, 5, 1),
        (240, 40, 5, 1),
    ]
    rows += [(120, 48, 5, 1), (144, 48, 5, 1), (288, 96, 5, 2), (576, 96, 5, 1), (576, 96, 5, 1)]
    layers, width = [unit(3, 16, 3, 2, activation=nn.Hardswish, eps=1e-3)], 16
    for index, row in enumerate(rows):
        activation = nn.ReLU if index < 3 else nn.Hardswish
        layers.append(InvertedResidual(width, *row, activation, index not in (1, 2), eps=1e-3))
        width = row[1]
    last = unit(96, 576, activation=nn.Hardswish, eps=1e-3)
    return nn.Sequential(*layers, last, *head(1024, nn.Linear(576, 1024), nn.Hardswish()))


class Fire(nn.Module):
    def __init__(self, inputs, narrow):
        super().__init__()
        self.squeeze = nn.Conv2d(inputs, narrow, 1)
        self.point, self.wide = (
            nn.Conv2d(narrow, 4 * narrow, 1),
            nn.Conv2d(narrow, 4 * narrow, 3, padding=1),
        )

    def forward(self, x):
        x = self.squeeze(x).relu_()
        return torch.cat([self.point(x).relu(), self.wide(x).relu()], 1)


def squeezenet():
    layers, width = [nn.Conv2d(3, 64, 3, 2), nn.ReLU()], 64
    for index, narrow in enumerate((16, 16, 32, 32, 48, 48, 64, 64)):
        layers += [nn.MaxPool2d(3, 2, ceil_mode=True)] * (index in (0, 2, 4)) + [
            Fire(width, narrow)
        ]
        width = 8 * narrow
    ending = nn.Dropout(), nn.Conv2d(512, 1000, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return nn.Sequential(*layers, *ending)


def preactivated(inputs, outputs, kernel):
    conv = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=False)
    return nn.Sequential(nn.BatchNorm2d(inputs), nn.ReLU(inplace=True), conv)


class DenseBlock(nn.ModuleList):
    def forward(self, x):
        features = [x]
        for layer in self:
            features.append(layer(torch.cat(features, 1)))
        return torch.cat(features, 1)


def densenet121():
    layers, width = [unit(3, 64, 7, 2), nn.MaxPool2d(3, 2, 1)], 64
    for depth in (6, 12, 24, 16):
        widths = range(width, width + 32 * depth, 32)
        layers.append(
            DenseBlock(
                nn.Sequential(preactivated(n, 128, 1), preactivated(128, 32, 3)) for n in widths
            )
        )
        width += 32 * depth
        if depth != 16:
            layers += [preactivated(width, width // 2, 1), nn.AvgPool2d(2)]
            width //= 2
    return nn.Sequential(*layers, nn.BatchNorm2d(width), nn.ReLU(), *head(width))


class UNet(nn.Module):
    """Pads on the way up, as an input of odd size needs."""

    def __init__(self):
        super().__init__()
        widths = (16, 32, 64, 128)

        def twice(inputs, outputs):
            return nn.Sequential(unit(inputs, outputs, 3), unit(outputs, outputs, 3))

        self.down = nn.ModuleList(map(twice, (3, *widths), widths))
        self.grow = nn.ModuleList(nn.ConvTranspose2d(2 * n, n, 2, 2) for n in widths[2::-1])
        self.grow[1] = nn.Sequential(nn.Upsample(scale_factor=2), nn.Conv2d(64, 32, 1))
        self.up = nn.ModuleList(twice(2 * n, n) for n in widths[2::-1])
        self.classes = nn.Conv2d(16, 2, 1)

    def forward(self, x):
        skips = []
        for block in self.down:
            x = block(F.max_pool2d(x, 2) if skips else x)
            skips.append(x)
        for grow, block, skip in zip(self.grow, self.up, skips[2::-1], strict=True):
            x = grow(x)
            x = F.pad(x, [0, skip.shape[3] - x.shape[3], 0, skip.shape[2] - x.shape[2]])
            x = block(torch.cat([skip, x], 1))
        return self.classes(x)


def as_if_trained(model, x):
    """Weights and statistics under which every layer matters to the output."""
    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            nn.init.kaiming_normal_(module.weight)
        elif isinstance(module, nn.BatchNorm2d):
            module.momentum = None
            nn.init.uniform_(module.weight, 0.3, 0.8)
            nn.init.uniform_(module.bias, 0, 1)
    with torch.no_grad():
        model.train()(torch.randn(2, *x.shape[1:]))
    return model.eval()
