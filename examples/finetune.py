"""Fine-tunes the example model for new classes, in a plain PyTorch loop with Caffe's update rule.

Usage: python examples/finetune.py [DATABASE] [--output FOLDER]. The database is an LMDB or LevelDB
of grey images. Without one, the task is to tell upright bars from lying ones.
"""

import argparse
from itertools import chain, islice, repeat
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torchcaffe
from torchcaffe import converters, solvers
from torchcaffe.data import DatumDataset


def bars(count: int) -> TensorDataset:
    images, labels = torch.rand(count, 1, 28, 28) * 60, torch.arange(count) % 2
    for image, label, place in zip(images, labels, torch.randint(25, (count,)), strict=True):
        image.narrow(1 + int(label), int(place), 3).fill_(255)
    return TensorDataset(images, labels)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("database", nargs="?")
parser.add_argument("--classes", type=int, default=10)
parser.add_argument("--iterations", type=int, default=60)
parser.add_argument("--output", type=Path, help="a folder for the result, as Caffe files")
args = parser.parse_args()
device = "cuda" if torch.cuda.is_available() else "cpu"
dataset = DatumDataset(args.database) if args.database else bars(256)

# The Caffe model up to its last pooling, under a new head.
source = Path(__file__).parent / "fashion_mnist"
features = torchcaffe.load(source / "net.prototxt", source / "net.caffemodel", outputs="pool3")
head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, args.classes)]
model = nn.Sequential(features, *head).to(device).train()

# The groups carry the prototxt's lr_mult and decay_mult. `solvers.from_solver(file, model)` makes
# both objects from a solver file instead.
groups = solvers.param_groups(model, lr=0.03, weight_decay=0.0005)
optimizer = solvers.SGD(groups, lr=0.03, momentum=0.9)
scheduler = solvers.LRPolicy(optimizer, "poly", power=1, max_iter=args.iterations)

batches = chain.from_iterable(repeat(DataLoader(dataset, batch_size=32, shuffle=True)))
for iteration, (images, labels) in enumerate(islice(batches, args.iterations), 1):
    scores, labels = model(images.to(device) / 255), labels.to(device)
    loss = nn.functional.cross_entropy(scores, labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    scheduler.step()
    if iteration % 20 == 0:
        accuracy = (scores.argmax(1) == labels).float().mean()
        print(f"iteration {iteration}: loss {loss.item():.3f}, batch accuracy {accuracy:.2f}")

if args.output:
    args.output.mkdir(exist_ok=True)
    files = args.output / "tuned.prototxt", args.output / "tuned.caffemodel"
    print(converters.to_caffe(model.cpu().eval(), (images[:1] / 255,), *files))
