"""Random nets of BatchNorm, Scale, ReLU and Eltwise, wired in every way that Caffe allows."""

import random

from .nets import conv, inputs, layer

_SHAPES = [
    (4, 3, 5, 4),
    (1, 3, 6, 5),
    (5, 1, 4, 4),
    (6, 3, 1, 5),
    (12, 3, 1, 1),
    (12, 3),
    (4, 3, 6),
]


class NormNet:
    def __init__(self, seed):
        self._rng = rng = random.Random(seed)
        self._shape, self._names = rng.choice(_SHAPES), (f"l{i}" for i in range(999))
        self.phase = int(rng.random() < 0.15)
        self.is_forced = rng.random() < 0.6
        self.text = "force_backward: true\n" * self.is_forced + inputs(x=self._shape)
        x, earlier = self._product("x"), []
        for _ in range(rng.randint(1, 3)):
            earlier.append(x)
            x = self._block(self._product(x) if rng.random() < 0.7 else self._copy(x))
            if rng.random() < 0.5:
                x = self._rectify(self._add("Eltwise", f"{x} {rng.choice(earlier)}", False))
        if len(self._shape) == 4 and rng.random() < 0.3:
            x = self._add("Pooling", x, False, "pooling_param { kernel_size: 1 }")
        if not self.is_forced:
            self.text += inputs(target=self._shape) + layer("EuclideanLoss", f"{x} target", "loss")

    def _add(self, kind, bottom, in_place, settings=""):
        name = next(self._names)
        top = bottom if in_place else name
        self.text += layer(kind, bottom, top, settings, name)
        return top

    def _copy(self, x):
        return self._add("Power", x, False)

    def _product(self, x):
        if len(self._shape) != 4:
            return self._add("Bias", x, False)
        top = next(self._names)
        self.text += conv(x, top, f"num_output: {self._shape[1]} kernel_size: 3 pad: 1")
        return top

    def _rectify(self, x):
        slope = self._rng.choice([0, 0, 0.1])
        return self._add("ReLU", x, self._coin(0.7), f"relu_param {{ negative_slope: {slope} }}")

    def _coin(self, chance):
        return self._rng.random() < chance

    def _block(self, x):
        choose = self._rng.choice
        mode = choose(["", "", "", "use_global_stats: true", "use_global_stats: false"])
        fading = choose(["", "moving_average_fraction: 0.5"])
        settings = f"batch_norm_param {{ eps: {choose([1e-5, 0.01])} {mode} {fading} }}"
        names = [f'name: "shared{i}"' for i in range(3)] if self._coin(0.3) else [""] * 3
        if self._coin(0.7):
            settings += "".join(f"param {{ {name} lr_mult: 0 }}" for name in names)
        x = self._add("BatchNorm", x, self._coin(0.5), settings)
        if self._coin(0.15):  # a second reader
            self._add("AbsVal", x, False)
            x = self._copy(x)
        if self._coin(0.85):
            has_bias = self._coin(0.7)
            settings = f"scale_param {{ bias_term: {str(has_bias).lower()} }}"
            # Caffe's Scale overwrites a shared diff at batch 1, and leaves working values in a
            # diff that it does not propagate. Ours does neither.
            shared = 'param { name: "scale" }' * (self._shape[0] > 1)
            settings += choose(["", "", shared, "param { lr_mult: 0 }"])
            in_place = self._coin(0.5)
            settings += "propagate_down: false" * (in_place and self._coin(0.2))
            x = self._add("Scale", x, in_place, settings)
        return self._rectify(x) if self._coin(0.7) else x
