import numpy as np
import pytest
import torch

from torchcaffe import Blob, ShapeError
from torchcaffe.formats import schema


def counting(*sizes, device="cpu"):
    blob = Blob(*sizes, device=device)
    blob.data = torch.arange(blob.count()).view(blob.shape)
    blob.diff = -2 * blob.data
    return blob


def test_starts_as_zeros_and_allocates_diff_on_first_use(device):
    blob = Blob(2, 3, device=device)
    assert blob.data.tolist() == [[0] * 3] * 2
    blob.scale_diff(2)
    blob.update()
    assert blob.asum_diff() == 0
    assert not blob.diff_memory.allocated
    assert (blob.diff.shape, blob.diff.device.type) == ((2, 3), device)


def test_no_axes():
    blob = Blob()
    blob.data = 4
    assert (blob.count(), blob.num, blob.data_at(), blob.shape_string()) == (1, 1, 4, "(1)")


def test_reshape_keeps_its_capacity(device):
    blob = counting(2, 3, device=device)
    view = blob.data
    blob.reshape(4)
    assert blob.data.tolist() == [0, 1, 2, 3]
    blob.reshape((3, 2))
    assert blob.diff.flatten().tolist() == [0, -2, -4, -6, -8, -10]
    assert blob.data.data_ptr() == view.data_ptr()
    blob.reshape(7)
    assert not blob.data.any()
    assert not blob.diff.any()
    assert view.sum() == 15  # an old view keeps its values


def test_axes():
    blob = Blob(2, 3, 4)
    assert (blob.num, blob.channels, blob.height, blob.width) == (2, 3, 4, 1)
    assert [blob.count(), blob.count(1), blob.count(0, 2), blob.count(3)] == [24, 12, 6, 1]
    assert (blob.num_axes, blob.canonical_axis(-1), blob.shape_string()) == (3, 2, "2 3 4 (24)")


@pytest.mark.parametrize(
    "call",
    [
        lambda blob: blob.count(2, 1),
        lambda blob: blob.canonical_axis(2),
        lambda blob: blob.offset(0, 3),
        lambda blob: blob.offset(0, 0, 0, 0, 0),
        lambda blob: blob.reshape(-1),
        lambda blob: blob.reshape(2**16, 2**15),
        lambda blob: blob.reshape([1] * 33),
        lambda blob: Blob(1, 1, 1, 1, 1).num,
        lambda blob: blob.copy_from(Blob(3, 2)),
        lambda blob: blob.share_data(Blob(5)),
        lambda blob: setattr(blob, "data", torch.ones(3)),
    ],
)
def test_bad_shapes_change_nothing(call):
    blob = counting(2, 3)
    with pytest.raises(ShapeError):
        call(blob)
    assert blob.data.tolist() == [[0, 1, 2], [3, 4, 5]]


def test_offsets(device):
    blob = counting(2, 3, 4, device=device)
    assert [blob.offset(1), blob.offset(1, 2), blob.offset([1, 2, 3]), blob.offset(1, 2, 3, 0)] == [
        12,
        20,
        23,
        23,
    ]
    assert (blob.data_at(1, 0, 2), blob.diff_at([0, 1])) == (14, -8)
    assert counting(2, 1, 2, 1, 3).offset(1, 0, 1, 0, 2) == 11


def test_arithmetic(device):
    blob = counting(3, device=device)
    assert [blob.asum_data(), blob.asum_diff(), blob.sumsq_data(), blob.sumsq_diff()] == [
        3,
        6,
        5,
        20,
    ]
    blob.scale_data(3)
    blob.scale_diff(0.5)
    blob.update()
    blob.data += 1
    assert blob.data.tolist() == [1, 5, 9]


def test_copy_from_takes_one_field(device):
    source, blob = counting(3), Blob(1, device=device)
    blob.copy_from(source, diff=True, reshape=True)
    assert (blob.data.tolist(), blob.diff.tolist()) == ([0, 0, 0], [0, -2, -4])
    blob.copy_from(source)
    source.data.zero_()
    assert blob.data.tolist() == [0, 1, 2]


def test_sharing_keeps_each_shape(device):
    source, blob = counting(2, 2, device=device), Blob(4, device=device)
    blob.share_data(source)
    blob.data[3] = 9
    assert (source.data[1, 1], blob.asum_diff()) == (9, 0)
    blob.share_diff(source)
    assert blob.diff.tolist() == [0, -2, -4, -6]


def test_to_and_from_proto(device):
    source = counting(1, 3, device=device)
    plain, full = source.to_proto(), source.to_proto(write_diff=True)
    assert (list(plain.shape.dim), list(plain.data), list(plain.diff)) == ([1, 3], [0, 1, 2], [])
    blob = Blob(device=device)
    blob.from_proto(full)
    assert (blob.data.tolist(), blob.diff.tolist()) == ([[0, 1, 2]], [[0, -2, -4]])
    assert list(Blob(2, dtype=torch.float64).to_proto().double_data) == [0, 0]


def test_legacy_shapes_are_padded_on_the_left():
    message = schema.bvlc().BlobProto(num=1, channels=1, height=1, width=3, data=[1, 2, 3])
    blob = Blob(3)
    blob.from_proto(message, reshape=False)
    assert blob.data.tolist() == [1, 2, 3]
    message.num, message.width = 3, 1
    with pytest.raises(ShapeError, match=r"\(3, 1, 1, 1\).*\(3\)"):
        blob.from_proto(message, reshape=False)


def test_takes_arrays_of_any_layout():
    blob = Blob(3)
    blob.data = np.arange(3, dtype=">i2")[::-1]
    assert blob.data.tolist() == [2, 1, 0]
