"""Times the five nets and a training step against torch.nn, on one device.

Usage: python -m benchmarks.gpu [--device cuda] [NET ...]. It needs only torchcaffe's core packages.
"""

import argparse
import statistics
import time

import torch

import torchcaffe
from torchcaffe.core.devices import time_when_idle
from torchcaffe.core.precision import exact

from .architectures import SIDES, definition
from .by_hand import ByHand, training_step


def race(title, runners, device, rounds):
    """Print each runner's median time, and its speed over the first's, once the results agree."""
    want = None
    for name, run in runners.items():
        result = run()
        result = (next(iter(result.values())) if isinstance(result, dict) else result).detach()
        want = result.clone() if want is None else want
        if not (error := (result - want).abs().max() / want.abs().max()) <= 1e-4:
            raise SystemExit(f"{title}: {name} is {error:.1e} from torch.nn")
    times = {name: [] for name in runners}
    for _ in range(rounds):
        for name, run in runners.items():
            start = time.perf_counter()
            run()
            times[name].append(time_when_idle(device) - start)
    medians = {name: 1000 * statistics.median(found) for name, found in times.items()}
    peer = next(iter(medians.values()))
    cells = (f"{name} {ms:.2f} ms ({peer / ms:.2f}x)" for name, ms in medians.items())
    print(f"{title}: {', '.join(cells)}", flush=True)


def load(net, batch, device, phase):
    model = torchcaffe.load(definition(net, batch, phase == "train"), phase=phase, device=device)
    for name, statistic in model.named_buffers():
        statistic.fill_(0 if name.endswith("mean_sum") else 1)
    return model


@torch.no_grad()
def inference(net, batch, device, rounds):
    model = load(net, batch, device, "test")
    by_hand, x = ByHand(model), torch.rand(model.input_shapes["data"], device=device)
    models = {"torch.nn": by_hand, "load": model, "optimize": torchcaffe.optimize(model)}
    if batch == 1:  # compiling takes most of the time
        torch.compiler.reset()
        models["torch.nn compiled"] = torch.compile(by_hand, mode="reduce-overhead")
        models["optimize compiled"] = torchcaffe.optimize(model, compile=True)
    runners = {name: lambda model=model: model(x) for name, model in models.items()}
    race(f"{net.__name__}, batch {batch}", runners, device, rounds)


def training(net, batch, device, rounds):
    model = load(net, batch, device, "train")
    data = torch.rand(model.input_shapes["data"], device=device)
    label = torch.randint(1000, (batch,), device=device)
    models = {"torch.nn": ByHand(model), "load": model}
    runners = {name: training_step(model, data, label) for name, model in models.items()}
    race(f"{net.__name__}, training at batch {batch}", runners, device, rounds)


def main():
    nets = {net.__name__: net for net in SIDES}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nets", nargs="*", default=list(nets))
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--rounds", type=int, default=50)
    args = parser.parse_args()
    with exact(args.device):  # the peer computes in full float32 too
        for net in map(nets.__getitem__, args.nets):
            for batch in (1, 8):
                inference(net, batch, args.device, args.rounds)
            training(net, 32, args.device, args.rounds)


if __name__ == "__main__":
    main()
