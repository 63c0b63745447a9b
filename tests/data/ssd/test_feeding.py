"""AnnotatedData among workers and ranks, as a Dataset, and as the inputs of a module."""

import pickle

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import torchcaffe
from tests.support.annotated import BOX, annotated, annotated_layer, annotated_net, picture, tops
from tests.support.nets import conv, define, layer
from tests.support.training import write_database
from torchcaffe import CaffeError, Net
from torchcaffe.data import AnnotatedDataset

pytest.importorskip("cv2")
RESIZE = "resize_param { height: 8 width: 10 } mean_value: 100 "
RANDOM = (
    RESIZE + "mirror: true crop_size: 7 expand_param { prob: 0.5 max_expand_ratio: 3 } "
    "distort_param { brightness_prob: 0.5 brightness_delta: 30 }",
    "batch_sampler { sampler { min_scale: 0.5 } max_sample: 1 }",
)


@pytest.fixture
def records():
    """The k-th has k % 3 boxes of class k."""
    values = [annotated(picture(20 + k, seed=k), [(k, *BOX[1:])] * (k % 3)) for k in range(6)]
    write_database("db", values, "LEVELDB")
    return values


def test_a_seed_gives_the_same_batches_whatever_the_workers(records):
    def batches(seed, workers):
        torch.manual_seed(seed)
        net = annotated_net(records, *RANDOM, batch=5, data=f"threads: {workers}")
        return [top.tobytes() for _ in range(2) for top in tops(net)]

    assert batches(1, 1) == batches(1, 4) != batches(2, 4)


def test_ranks_take_turns_and_draw_apart(records):
    def batch(rank, *settings):
        torch.manual_seed(0)
        text = annotated_layer(*settings, batch=3)
        return tops(Net(define(text), phase="train", share=(rank, 2)))

    assert [batch(rank, RESIZE)[1][:, :2].tolist() for rank in (0, 1)] == [
        [[1, 2], [1, 2], [2, 4]],
        [[0, 1], [2, 5], [2, 5]],
    ]
    salt = "noise_param { saltpepper: true saltpepper_param { fraction: 0.5 value: 255 } }"
    first, second = (batch(rank, RESIZE + salt)[0] == 155 for rank in (0, 1))
    assert (first != second).mean() > 0.3


def test_the_dataset_gives_the_layers_batches(records):
    definition = define(annotated_layer(RESIZE + "crop_size: 7", "batch_sampler {}", batch=1))
    net, dataset = Net(definition), AnnotatedDataset(definition, phase="test")
    dataset = pickle.loads(pickle.dumps(dataset))
    loader = DataLoader(dataset, dataset.batch_size, collate_fn=dataset.collate)
    assert len(loader) == 6
    for images, truth in loader:
        outputs = net.forward()
        assert torch.equal(images, outputs["image"])
        assert torch.equal(truth, outputs["label"])
    truth = dataset.collate([dataset[k] for k in range(3)])[1]
    assert truth[0, 0, :, :2].tolist() == [[1, 1], [2, 2], [2, 2]]


def test_the_dataset_follows_torchs_seed(records):
    dataset = AnnotatedDataset(define(annotated_layer(*RANDOM).replace('"db"', '""')), source="db")
    torch.manual_seed(3)
    first, second = dataset[1][0], dataset[1][0]
    torch.manual_seed(3)
    assert torch.equal(dataset[1][0], first)
    assert not torch.equal(first, second)


def test_the_dataset_takes_the_layer_of_its_phase(records):
    def in_phase(phase, side):
        text = annotated_layer(f"crop_size: {side}")
        return text.replace("transform_param", f"include {{ phase: {phase} }} transform_param")

    both = define(in_phase("TRAIN", 3), in_phase("TEST", 5))
    assert [AnnotatedDataset(both, phase=p)[0][0].shape[1] for p in ("train", "test")] == [3, 5]
    with pytest.raises(CaffeError, match="0 AnnotatedData layers in phase 'train'"):
        AnnotatedDataset(define(in_phase("TEST", 5)))
    with pytest.raises(CaffeError, match="rotate"):
        AnnotatedDataset(define(annotated_layer("rotate_by_chance: 1")))


@pytest.mark.parametrize(
    ("transform", "shape"),
    [(RESIZE, (4, 3, 8, 10)), (RESIZE + "force_gray: true crop_size: 6", (4, 1, 6, 6))],
)
def test_a_module_needs_no_database_and_takes_any_number_of_boxes(transform, shape):
    text = annotated_layer(transform, batch=4), conv("image"), layer("Reduction", "label", "sum")
    model = torchcaffe.load(define(*text), phase="train")
    assert model.input_shapes == {"image": shape, "label": (1, 1, 1, 8)}
    for count in (1, 5):
        assert model(torch.zeros(shape), torch.ones(1, 1, count, 8))["sum"] == 8 * count


def test_the_truth_starts_with_the_first_records_boxes():
    net = annotated_net([annotated(picture(), [BOX] * 3)], batch=2)
    assert [blob.shape for blob in net.blobs.values()] == [(2, 3, 24, 32), (1, 1, 3, 8)]
    np.testing.assert_array_equal(tops(net)[1][:, 0], [0, 0, 0, 1, 1, 1])
