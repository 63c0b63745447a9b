"""Solvers, MemoryData and Python layers through pycaffe. Real Caffe runs this as a script."""

import pickle
import sys
from pathlib import Path

import numpy as np

import caffe


class Counter(caffe.Layer):
    """A data layer whose batches grow, and which fills one top in its setup."""

    def setup(self, bottom, top):
        self.calls, self.rows = ["setup"], 1
        top[1].reshape(1)
        top[1].data[...] = float(self.param_str) + self.phase

    def reshape(self, bottom, top):
        self.calls.append("reshape")
        top[0].reshape(self.rows, 3)

    def forward(self, bottom, top):
        self.calls.append("forward")
        top[0].data[...] = np.sin(np.arange(top[0].count) + self.rows).reshape(-1, 3)
        self.rows += 1

    def backward(self, top, propagate_down, bottom):
        self.calls.append("backward")


class Gain(caffe.Layer):
    """Learns a factor for each column. It works in place too."""

    def setup(self, bottom, top):
        self.blobs.add_blob(bottom[0].channels)
        self.blobs[0].data[...] = np.linspace(0.5, 2, self.blobs[0].count)

    def reshape(self, bottom, top):
        top[0].reshape(*bottom[0].shape)

    def forward(self, bottom, top):
        self.x = bottom[0].data.copy()
        top[0].data[...] = self.x * self.blobs[0].data

    def backward(self, top, propagate_down, bottom):
        self.asked = list(propagate_down)
        self.blobs[0].diff[...] += (top[0].diff * self.x).sum(0)
        if propagate_down[0]:
            bottom[0].diff[...] = top[0].diff * self.blobs[0].data


class Squares(caffe.Layer):
    def setup(self, bottom, top):
        pass

    def reshape(self, bottom, top):
        top[0].reshape()

    def forward(self, bottom, top):
        if self.param_str == "fail":
            raise KeyError("on purpose")
        top[0].data[...] = ((bottom[0].data - bottom[1].data) ** 2).mean()

    def backward(self, top, propagate_down, bottom):
        self.asked = list(propagate_down)
        bottom[0].diff[...] = top[0].diff * 2 * (bottom[0].data - bottom[1].data) / bottom[0].count


class Keeper(caffe.Layer):
    """Does all its work through the arrays that it took in its setup."""

    def setup(self, bottom, top):
        self.found = [bottom[index].data.copy() for index in range(len(bottom))]
        self.blobs.add_blob(2, 2)
        top[0].reshape(*bottom[0].shape)
        top[0].data[...] = 5
        self.x, self.y = bottom[0].data, top[0].data
        self.views = {
            "gain": [self.blobs[0].data[1, 1:]],
            "diffs": (self.blobs[0].diff, top[0].diff),
        }
        self.views["gain"][0][...] = 0.5

    def reshape(self, bottom, top):
        del top[0]  # from a list of this call's own

    def forward(self, bottom, top):
        self.y[...] = self.x * self.views["gain"][0]

    def backward(self, top, propagate_down, bottom):
        own, given = self.views["diffs"]
        own[1, 1] += (given * self.x).sum()


def python(kind, name, wires, text=""):
    block = f'python_param {{ module: "{__name__}" layer: "{kind}" param_str: "{text}" }}'
    return f'layer {{ name: "{name}" type: "Python" {wires} {block} }}\n'


BODY = (
    python("Gain", "first", 'bottom: "x" top: "g"')
    + 'layer { name: "fc" type: "InnerProduct" bottom: "g" top: "h" inner_product_param { '
    "num_output: 2 weight_filler { value: 0.3 } bias_filler { value: -0.2 } } }\n"
    + python("Gain", "second", 'bottom: "h" top: "h" param { lr_mult: 2 }')
    + 'layer { name: "tanh" type: "TanH" bottom: "h" top: "y" }\n'
    + python("Squares", "loss", 'bottom: "y" bottom: "t" top: "loss" loss_weight: 3')
)
SOURCE = python("Counter", "source", 'top: "x" top: "t"', "0.25")
MEMORY = """layer { name: "m" type: "MemoryData" top: "x" top: "t"
  memory_data_param { batch_size: 2 channels: 3 height: 1 width: 1 } }
layer { name: "fc" type: "InnerProduct" bottom: "x" top: "y"
  inner_product_param { num_output: 1 weight_filler { value: 0.5 } } }
layer { name: "loss" type: "EuclideanLoss" bottom: "y" bottom: "t" top: "loss" }
"""


KEEPERS = (
    """layer { name: "d" type: "DummyData" top: "a" top: "b" top: "c" top: "noise"
  dummy_data_param { shape { dim: 1 dim: 2 } data_filler { value: 1 } data_filler { value: 2 }
    data_filler { value: 3 } data_filler { type: "uniform" min: 4 max: 4 } } }
layer { name: "r" type: "Reshape" bottom: "b" top: "r" reshape_param { shape { dim: -1 } } }
layer { name: "f" type: "Flatten" bottom: "c" top: "f" }
"""
    + python("Keeper", "one", 'bottom: "a" bottom: "r" bottom: "f" bottom: "noise" top: "y"')
    + python("Keeper", "two", 'bottom: "y" top: "z" loss_weight: 2')
)


def written(folder, text, name="net"):
    Path(folder, name).write_text(text)
    return str(Path(folder, name))


def solver_file(folder, net, settings=""):
    text = f'net: "{written(folder, net)}" base_lr: 0.1 lr_policy: "exp" gamma: 0.9 max_iter: 6 '
    return written(folder, text + f'snapshot_prefix: "{folder}/model" {settings}', "solver")


def state(net):
    blobs = {**net.blobs, **{name + "/0": blobs[0] for name, blobs in net.params.items()}}
    return {name: [blob.data.copy(), blob.diff.copy()] for name, blob in blobs.items()}


def raised(call, *arguments):
    try:
        call(*arguments)
    except (RuntimeError, KeyError) as error:
        return type(error).__name__
    return None


def python_layers(folder):
    settings = "momentum: 0.5 iter_size: 2 weight_decay: 0.1 test_iter: 1 test_interval: 2"
    solver = caffe.get_solver(solver_file(folder, SOURCE + BODY, settings))
    yield "at setup", state(solver.net)
    solver.net.params["fc"][0].data[0, 1] = -1
    solver.step(3)
    yield "trained", [solver.iter, state(solver.net), state(solver.test_nets[0])]
    layers = solver.net.layers
    yield "objects", [(n.type, isinstance(n, caffe.Layer), isinstance(n, Gain)) for n in layers]
    yield "calls", [layers[0].calls, layers[1].asked, layers[3].asked, layers[5].asked]
    solver.net.save(str(Path(folder, "saved")))
    net = caffe.Net(str(Path(folder, "net")), str(Path(folder, "saved")), caffe.TEST)
    yield "reloaded", net.forward()["loss"].copy()

    failing = SOURCE + python("Squares", "loss", 'bottom: "x" bottom: "t" top: "loss"', "fail")
    net = caffe.Net(written(folder, failing), caffe.TEST)
    yield "failing", [net.blob_loss_weights["loss"], raised(net.forward)]


def views_from_setup(folder):
    solver = caffe.get_solver(solver_file(folder, KEEPERS, "momentum: 0.5"))
    net = solver.net
    yield "found", [net.layer_dict[name].found for name in ("one", "two")]
    solver.step(2)
    yield "trained", state(net)
    net.save(str(Path(folder, "saved")))
    again = caffe.Net(str(Path(folder, "net")), caffe.TEST, weights=str(Path(folder, "saved")))
    yield "loaded", again.forward()["z"].copy()


def solvers(folder):
    data = np.cos(np.arange(18, dtype=np.float32)).reshape(6, 3, 1, 1)
    labels = np.arange(6, dtype=np.float32)
    file = solver_file(folder, MEMORY, 'type: "AdaGrad"')
    for name in ("SGD", "Nesterov", "AdaGrad", "RMSProp", "AdaDelta", "Adam", None):
        solver, events = (getattr(caffe, name + "Solver") if name else caffe.get_solver)(file), []
        solver.add_callback(lambda e=events: e.append("start"), lambda e=events: e.append("ready"))
        solver.net.set_input_arrays(data, labels)
        solver.step(2)
        solver.snapshot()
        solver.step(1)
        solver.restore(f"{folder}/model_iter_2.solverstate")
        restored = [solver.iter, solver.net.params["fc"][0].data.copy()]
        solver.solve()
        yield str(name), [restored, solver.iter, solver.param.max_iter, events, state(solver.net)]
    wrong = [(data.astype(float), labels), (data[:3], labels[:3]), (data, labels[:2])]
    yield "arrays", [raised(solver.net.set_input_arrays, *arrays) for arrays in wrong]


def seeds(folder):
    file = written(folder, MEMORY.replace("value: 0.5", 'type: "gaussian"'))
    drawn = []
    for seed in (1, 1, 2):
        caffe.set_random_seed(seed)
        drawn.append(caffe.Net(file, caffe.TEST).params["fc"][0].data.tolist())
    yield "repeated", [drawn[0] == drawn[1], drawn[1] == drawn[2]]
    timer = caffe.Timer()
    timer.start()
    timer.stop()
    yield "timer", [type(timer.ms).__name__, timer.ms == timer.ms]
    yield "ranks", [caffe.solver_count(), caffe.solver_rank(), caffe.has_nccl()]


TOPICS = {topic.__name__: topic for topic in (python_layers, views_from_setup, solvers, seeds)}

if __name__ == "__main__":
    seen = {name: dict(topic(sys.argv[1])) for name, topic in TOPICS.items()}
    seen["types"] = list(caffe.layer_type_list())
    Path(sys.argv[1], "seen.pickle").write_bytes(pickle.dumps(seen))
