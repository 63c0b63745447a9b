"""A seeded generator of nets that real Caffe 1.0 runs. It works its shapes out by itself.

It keeps clear of what differs between 1.0 and master, of random layers, and of the bugs that we
do not copy (docs/differences.md).
"""

import math
import random

import numpy as np

from .nets import FORCE, inputs, layer, shape

_MAX_COUNT = 1500


class RandomNet:
    def __init__(self, seed):
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.phase = self.random.randrange(2)
        self.forced = self.random.random() < 0.6
        self.inputs, self.shapes = {}, {}
        self._head, self._body = [FORCE] if self.forced else [], []
        self._unread, self._views = set(), set()
        self._fresh = None  # the last top, which nothing has read: a layer may overwrite it

        rank = self.random.choice([4, 4, 4, 4, 2, 3, 5])
        sizes = [self._int(1, 3), self._int(1, 4), *(self._int(3, 9) for _ in range(rank - 2))]
        self._latest = self._input(self.numbers.uniform(-1, 1, sizes))
        for _ in range(self._int(3, 12)):
            recent = self.random.random() < 0.7
            x = self._latest if recent else self.random.choice(list(self.shapes))
            self.random.choice(self._STEPS)(self, x, self.shapes[x])
        for name in sorted(self._unread):
            if self.shapes[name] and (not self.forced or self._chance(0.3)):
                self._loss(name, self.shapes[name])
        self.text = "".join(self._head + self._body)

    def _int(self, low, high):
        return self.random.randint(low, high)

    def _chance(self, probability=0.5):
        return self.random.random() < probability

    def _flag(self):
        return self.random.choice(["true", "false"])

    def _real(self, low, high):
        return round(self.random.uniform(low, high), 2)

    def _axis(self, sizes):
        """An axis, and a way to write it."""
        axis = self.random.randrange(len(sizes))
        return axis, axis - len(sizes) * self._chance(0.3)

    def _input(self, values, readable=True):
        name = f"in{len(self.inputs)}"
        self.inputs[name] = np.asarray(values, np.float32)
        self._head.append(inputs(**{name: np.shape(values)}))
        if readable:
            self.shapes[name] = np.shape(values)
        return name

    def _like(self, sizes):
        """An existing blob of that shape, or a new input."""
        found = [name for name, other in self.shapes.items() if other == tuple(sizes)]
        if found and self._chance(0.8):
            return self.random.choice(found)
        return self._input(self.numbers.uniform(-1, 1, sizes))

    def _add(self, kind, bottoms, shapes, settings="", in_place=False, params=0, view=False):
        if any(
            not 0 < math.prod(sizes) <= _MAX_COUNT or min(sizes, default=1) < 1 for sizes in shapes
        ):
            return None
        name = f"{kind.lower()}{len(self._body)}"
        tops = [f"{name}_{index}" for index in range(len(shapes))]
        if (
            in_place
            and bottoms[0] == self._fresh
            and bottoms.count(self._fresh) == 1
            and self._chance()
        ):
            tops = bottoms[:1]
        else:
            self._views.update(tops if view else ())
        frozen = params and self._chance(0.15)
        if frozen and "param {" not in settings.replace("_param {", ""):
            settings += " param { lr_mult: 0 }" * self._int(1, params)
        self._body.append(layer(kind, " ".join(bottoms), " ".join(tops), settings, name))
        self._unread = self._unread - set(bottoms) | set(tops)
        self.shapes.update(zip(tops, map(tuple, shapes), strict=True))
        self._latest = self._fresh = tops[0]
        return tops[0]

    def _convolution(self, x, sizes):
        if len(sizes) < 2:
            return
        kind = self.random.choice(["Convolution", "Convolution", "Deconvolution", "Im2col"])
        axis = 1 if self._chance(0.85) else self._int(1, len(sizes) - 1)
        group = self.random.choice([g for g in (1, 2, 3) if sizes[axis] % g == 0])
        outputs, spatial = group * self._int(1, 3), sizes[axis + 1 :]
        if not spatial and kind != "Convolution":
            return
        rows = [
            (self._int(1, 3), self._int(1, 3), self._int(0, 2), self._int(1, 2)) for _ in spatial
        ]
        top = []
        for size, (kernel, stride, pad, dilation) in zip(spatial, rows, strict=True):
            extent = dilation * (kernel - 1) + 1
            if kind == "Deconvolution":
                top.append(stride * (size - 1) + extent - 2 * pad)
            else:
                top.append(int((size + 2 * pad - extent) / stride) + 1)
        fields = "".join(
            f"kernel_size: {k} stride: {s} pad: {p} dilation: {d} " for k, s, p, d in rows
        )
        if kind == "Im2col":
            outputs = sizes[axis] * math.prod(row[0] for row in rows)
        else:
            fields += f"num_output: {outputs} group: {group} bias_term: {self._flag()}"
        settings = f"convolution_param {{ {fields} axis: {axis} }}"
        self._add(kind, [x], [(*sizes[:axis], outputs, *top)], settings, params=kind != "Im2col")

    def _pooling(self, x, sizes):
        if len(sizes) != 4:
            return
        method = self.random.choice(["MAX", "AVE"])
        if self._chance(0.1):
            settings = f"pooling_param {{ pool: {method} global_pooling: true }}"
            self._add("Pooling", [x], [(*sizes[:2], 1, 1)], settings)
            return
        kernels, strides = ([self._int(1, high) for _ in "hw"] for high in (4, 3))
        pads = [self._int(0, kernel - 1) * self._chance() for kernel in kernels]
        top, fields = [], f"pool: {method}"
        for axis, size, kernel, stride, pad in zip(
            "hw", sizes[2:], kernels, strides, pads, strict=True
        ):
            length = math.ceil((size + 2 * pad - kernel) / stride) + 1
            if (length - 1) * stride >= size + pad:
                if not any(pads):
                    return  # an empty window
                length -= 1
            top.append(length)
            fields += f" kernel_{axis}: {kernel} stride_{axis}: {stride} pad_{axis}: {pad}"
        self._add("Pooling", [x], [(*sizes[:2], *top)], f"pooling_param {{ {fields} }}")

    def _spp(self, x, sizes):
        if len(sizes) == 4 and min(sizes[2:]) >= 3:
            settings = (
                f"spp_param {{ pyramid_height: 2 pool: {self.random.choice(['MAX', 'AVE'])} }}"
            )
            self._add("SPP", [x], [(sizes[0], sizes[1] * 5)], settings)

    def _activation(self, x, sizes):
        kind, settings, in_place = self.random.choice(
            [
                ("ReLU", "", True),
                ("ReLU", f"relu_param {{ negative_slope: {self._real(-0.5, 0.5)} }}", True),
                ("ELU", f"elu_param {{ alpha: {self._real(0.2, 2)} }}", True),
                ("Sigmoid", "", True),
                ("TanH", "", True),
                ("BNLL", "", True),
                ("AbsVal", "", False),
                ("Dropout", "phase: TEST", True),
                (
                    "Power",
                    f"power_param {{ power: {self._int(0, 2)} scale: 0.7 shift: -0.2 }}",
                    False,
                ),
            ]
        )
        self._add(kind, [x], [sizes], settings, in_place)

    def _of_positive(self, x, sizes):
        positive = self._add("Sigmoid", [x], [sizes])
        affine = f"scale: {self._real(0.5, 2)} shift: {self._real(0.2, 1)}"
        base = self.random.choice([-1, 2, 0.5])
        kind, settings = self.random.choice(
            [
                ("Log", f"log_param {{ base: {base} {affine} }}"),
                ("Exp", f"exp_param {{ base: {base} {affine} }}"),
                ("Power", f"power_param {{ power: {self._real(-1.5, 2.5)} {affine} }}"),
            ]
        )
        if positive:
            self._add(kind, [positive], [sizes], settings)

    def _normalisation(self, x, sizes):
        if not sizes:
            return
        choices = [("Softmax", f"softmax_param {{ axis: {self._axis(sizes)[1]} }}", True, 0)]
        if len(sizes) > 1:
            stored = "true" if math.prod(sizes) < 8 * sizes[1] else self._flag()
            mode = "" if stored == "false" and self._chance() else f"use_global_stats: {stored}"
            choices += [("BatchNorm", f"batch_norm_param {{ {mode} eps: 0.01 }}", True, 0)] * 2
        if 2 <= len(sizes) <= 4:
            choices.append(("PReLU", f"prelu_param {{ channel_shared: {self._flag()} }}", True, 1))
        if len(sizes) == 4:
            region = self.random.choice(["ACROSS_CHANNELS", "WITHIN_CHANNEL"])
            beta = self.random.choice([0.75, 0.4])
            fields = f"local_size: {self.random.choice([1, 3, 5])} alpha: 0.8 beta: {beta} k: 2"
            choices.append(("LRN", f"lrn_param {{ {fields} norm_region: {region} }}", False, 0))
            fields = f"across_channels: {self._flag()} normalize_variance: {self._flag()} eps: 0.1"
            choices.append(("MVN", f"mvn_param {{ {fields} }}", False, 0))
        kind, settings, in_place, params = self.random.choice(choices)
        self._add(kind, [x], [sizes], settings, in_place, params)

    def _inner_product(self, x, sizes):
        if not sizes:
            return
        (axis, written), outputs, transpose = self._axis(sizes), self._int(2, 4), self._flag()
        fields = f"num_output: {outputs} axis: {written} transpose: {transpose}"
        settings = f"inner_product_param {{ {fields} bias_term: {self._flag()} }}"
        if self._chance():
            settings += f' param {{ name: "w{math.prod(sizes[axis:])}x{outputs}{transpose}" }}'
        top = self._add("InnerProduct", [x], [(*sizes[:axis], outputs)], settings, params=1)
        if top and self._chance(0.2):  # a second use of the same weights
            self._add("InnerProduct", [self._like(sizes)], [self.shapes[top]], settings, params=1)

    def _broadcast(self, x, sizes):
        # Scale leaves working values in a bottom diff that it does not propagate.
        kind = self.random.choice(["Scale", "Bias"]) if self.forced else "Bias"
        if not sizes:
            return
        axis, written = self._axis(sizes)
        span = self._int(0, len(sizes) - axis)
        bias = f"bias_term: {self._flag()}" if kind == "Scale" else ""
        settings = f"{kind.lower()}_param {{ axis: {written} num_axes: {span} {bias} }}"
        if self._chance(0.3) and span:
            self._add(kind, [x, self._like(sizes[axis : axis + span])], [sizes], settings)
        else:
            self._add(kind, [x], [sizes], settings, in_place=True, params=1)

    def _eltwise(self, x, sizes):
        bottoms = [x, *(self._like(sizes) for _ in range(self._int(1, 2)))]
        fields = f"operation: {self.random.choice(['SUM', 'PROD', 'MAX'])}"
        if "SUM" in fields and self._chance():
            fields += "".join(
                f" coeff: {self._real(0.2, 2) * (-1) ** i}" for i in range(len(bottoms))
            )
        settings = f"eltwise_param {{ {fields} }}"
        if self._chance(0.15):
            settings += "".join(f" propagate_down: {self._flag()}" for _ in bottoms)
        self._add("Eltwise", bottoms, [sizes], settings)

    def _along_axis(self, x, sizes):
        if not sizes:
            return
        axis, written = self._axis(sizes)
        length = sizes[axis]

        def resized(size):
            return (*sizes[:axis], size, *sizes[axis + 1 :])

        kind = self.random.choice(["Concat", "Slice", "Tile", "Crop", "Reduction"])
        if kind == "Concat":
            extra = self.random.choice([length, 1])
            settings = f"concat_param {{ axis: {written} }}"
            self._add(kind, [x, self._like(resized(extra))], [resized(length + extra)], settings)
        elif kind == "Slice" and length > 1:
            cut = self._int(1, length - 1)
            settings = f"slice_param {{ axis: {written} slice_point: {cut} }}"
            self._add(kind, [x], [resized(cut), resized(length - cut)], settings)
        elif kind == "Tile":
            self._add(
                kind, [x], [resized(2 * length)], f"tile_param {{ axis: {written} tiles: 2 }}"
            )
        elif kind == "Crop":
            top = (*sizes[:axis], *(self._int(1, size) for size in sizes[axis:]))
            room = [size - kept for size, kept in zip(sizes[axis:], top[axis:], strict=True)]
            offsets = "".join(f" offset: {self._int(0, most)}" for most in room)
            self._add(
                kind, [x, self._like(top)], [top], f"crop_param {{ axis: {written}{offsets} }}"
            )
        elif kind == "Reduction":
            operation = self.random.choice(["SUM", "ASUM", "SUMSQ", "MEAN"])
            coeff = 1 / math.prod(sizes[axis:]) ** 0.5
            fields = f"operation: {operation} axis: {written} coeff: {coeff:.3f}"
            self._add(kind, [x], [sizes[:axis]], f"reduction_param {{ {fields} }}")

    def _view(self, x, sizes):
        kind = self.random.choice(["Flatten", "Reshape", "Split"])
        if kind == "Split":
            self._add(kind, [x], [sizes, sizes], view=True)
        elif kind == "Reshape" and sizes:
            last = self.random.choice([n for n in (1, 2, 3) if math.prod(sizes[1:]) % n == 0])
            top = (sizes[0], math.prod(sizes[1:]) // last, last, 1)
            self._add(kind, [x], [top], f"reshape_param {{ {shape((0, -1, last, 1))} }}", view=True)
        elif sizes and x not in self._views and not x.startswith(("lstm", "rnn")):
            axis, written = self._axis(sizes)
            top = (*sizes[:axis], math.prod(sizes[axis:]))
            self._add("Flatten", [x], [top], f"flatten_param {{ axis: {written} }}", view=True)

    def _recurrent(self, x, sizes):
        if len(sizes) < 3 or sizes[0] < 2:
            return
        bottoms = [x, self._input(self.numbers.integers(0, 2, sizes[:2]), readable=False)]
        if self._chance(0.3):
            bottoms.append(self._input(self.numbers.uniform(-1, 1, (sizes[1], 2)), readable=False))
        kind = self.random.choice(["LSTM", "RNN"])
        self._add(kind, bottoms, [(*sizes[:2], 3)], "recurrent_param { num_output: 3 }", params=1)

    def _loss(self, x, sizes):
        kinds = ["EuclideanLoss"] * (len(sizes) <= 4) + ["SigmoidCrossEntropyLoss", "weight"]
        kind = self.random.choice(kinds + ["SoftmaxWithLoss"] * 2 * (len(sizes) > 1))
        mode = self.random.choice(["FULL", "VALID", "BATCH_SIZE", "NONE"])
        settings = f"loss_param {{ normalization: {mode} {'ignore_label: 0' * self._chance()} }}"
        weight = f" loss_weight: {self._real(0.2, 2)}"
        if kind == "weight":
            self._body.append(layer("TanH", x, f"{x}_loss", weight))
            return
        if kind == "SoftmaxWithLoss":
            target = self.numbers.integers(0, sizes[1], (sizes[0], *sizes[2:]))
        else:
            target = self.numbers.integers(0, 2, sizes)
        bottoms = f"{x} {self._input(target, readable=False)}"
        self._body.append(layer(kind, bottoms, f"{x}_loss", settings + weight * self._chance()))

    _STEPS = (
        *[_convolution, _activation, _normalisation, _along_axis] * 3,
        *[_pooling, _eltwise, _broadcast, _view] * 2,
        *[_inner_product, _of_positive, _spp, _recurrent],
    )
