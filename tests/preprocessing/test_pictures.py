"""Every form of a picture gives what Caffe's OpenCV reads."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torch import nn

import torchcaffe
from torchcaffe import ShapeError, UsageError

from ..support.nets import conv, define, inputs
from ..support.reference import FULL

cv2 = pytest.importorskip("cv2")
Image = pytest.importorskip("PIL.Image")

RGB = np.random.default_rng(0).integers(256, size=(7, 9, 3), dtype=np.uint8)
PLANES = torch.from_numpy(RGB).permute(2, 0, 1)
BGR = PLANES.flip(0).float()
MEAN = torch.tensor([10.0, 20, 30]).view(3, 1, 1)


def net(shape=(1, 3, 7, 9)):
    return torchcaffe.load(define(inputs(x=shape), conv()))


def prepared(shape=(1, 3, 7, 9), mean=0, **options):
    return torchcaffe.transform(net(shape), mean, **options)


@pytest.mark.parametrize(
    ("picture", "options"),
    [
        (Image.fromarray(RGB), {}),
        (RGB, {}),
        (RGB.transpose(2, 0, 1), {}),
        (RGB[..., ::-1], {"input_order": "bgr"}),
        (np.dstack([RGB, RGB[..., 0]]), {}),
        (RGB.astype(">u2") * 257, {}),
        (RGB.astype(np.int64), {}),
        (RGB / 255, {"input_range": 1}),
        (PLANES, {"input_range": 1}),  # which says nothing of bytes
        (PLANES.float(), {}),
        (PLANES / 255, {"input_range": 1}),
        (torch.from_numpy(RGB), {}),
    ],
    ids=range(12),
)
def test_all_forms_agree(picture, options):
    prepare = prepared(mean=[10, 20, 30], scale=0.5, **options)
    torch.testing.assert_close(prepare(picture), (BGR - MEAN) / 2, atol=1e-4, rtol=0)
    assert prepare([picture, picture]).shape == (2, 3, 7, 9)


def test_batches():
    prepare, want = prepared(), torch.stack([BGR, 255 - BGR])
    for batch in np.stack([RGB, 255 - RGB]), torch.stack([PLANES, 255 - PLANES]):
        assert torch.equal(prepare(batch), want)
    assert torch.equal(prepare([RGB, (255 - PLANES)[None]]), want)
    with pytest.raises(ShapeError, match=r"\(3, 5, 9\), \(3, 7, 9\)"):
        prepared(resize=False)([RGB, RGB[:5]])


def rotated():
    exif = Image.Exif()
    exif[0x0112] = 6
    return Image.fromarray(RGB), {"exif": exif, "format": "JPEG", "subsampling": 0}


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(
    ("image", "saving"),
    [
        rotated(),
        (Image.fromarray(np.dstack([RGB, RGB[..., 0]])), {}),
        (Image.fromarray(RGB).quantize(16), {"transparency": bytes(range(16))}),
        (Image.fromarray(RGB[..., :2]), {}),
        (Image.fromarray(RGB[..., 0].astype(np.uint16) * 256 + 77), {}),
        (Image.fromarray(RGB[..., 0] > 99), {}),
    ],
    ids=["exif", "alpha", "palette", "grey-alpha", "16-bit", "1-bit"],
)
def test_files_of_every_kind(tmp_path, image, saving, channels):
    image.save(path := tmp_path / "été.png", **saving)
    mode = cv2.IMREAD_COLOR if channels == 3 else cv2.IMREAD_GRAYSCALE
    want = np.atleast_3d(cv2.imdecode(np.fromfile(path, np.uint8), mode)).transpose(2, 0, 1)
    assert want.shape[1:] == ((9, 7) if "exif" in saving else (7, 9))
    prepare = prepared((1, channels, 7, 9), resize=False)
    np.testing.assert_array_equal(prepare(path), want)
    with Image.open(path) as opened:
        # A JPEG holds its own grey, which Pillow computes again from clipped colours.
        error = np.abs(prepare(opened).numpy() - want)
        assert error.mean() < 1 if "exif" in saving else error.max() <= (channels == 1)


def test_grey_and_colour_go_either_way():
    grey = cv2.cvtColor(RGB, cv2.COLOR_RGB2GRAY)
    np.testing.assert_allclose(prepared((1, 1, 7, 9))(PLANES)[0], grey, atol=0.51)
    np.testing.assert_array_equal(prepared()(grey), [grey] * 3)
    six = torch.arange(6 * 7 * 9.0).view(6, 7, 9)
    assert torch.equal(prepared((1, 6, 7, 9))(six.permute(1, 2, 0).numpy()), six)


def test_resizing_is_pillows_with_smoothing_and_opencvs_without():
    smooth = [Image.fromarray(x.numpy()).resize((4, 3), Image.BILINEAR) for x in BGR]
    np.testing.assert_allclose(prepared((1, 3, 3, 4))(RGB), np.stack(smooth), atol=1e-3)
    plain, want = prepared((1, 3, 3, 4), antialias=False), cv2.resize(RGB, (4, 3))[..., ::-1]
    np.testing.assert_array_equal(plain(RGB[None])[0].permute(1, 2, 0), want)
    np.testing.assert_allclose(plain(PLANES).permute(1, 2, 0), want, atol=1)
    turned = prepared((1, 3, 4, 3), antialias=False, transpose=True)
    np.testing.assert_array_equal(turned(RGB), want.T)


@pytest.mark.parametrize(
    ("picture", "error", "message"),
    [
        (PLANES / 255, UsageError, "input_range=1"),
        (RGB / 127.5 - 1, UsageError, "input_range=1"),
        (torch.ones(5, 7, 9), ShapeError, "no picture"),
        (torch.ones(3, 0, 9), ShapeError, "no picture"),
        (PLANES > 9, UsageError, "holds numbers"),
        (None, UsageError, "NoneType"),
        ([], ShapeError, "none"),
        (__file__, torchcaffe.FormatError, "not an image"),
    ],
    ids=range(8),
)
def test_what_is_no_picture_is_refused(picture, error, message):
    with pytest.raises(error, match=message):
        prepared()(picture)


def test_the_inverse_gives_the_picture_back():
    options = {"mean": np.arange(3 * 11 * 9).reshape(3, 11, 9), "scale": [0.5, 2, 3]}
    prepare = prepared((1, 3, 9, 7), transpose=True, input_range=1, **options)
    torch.testing.assert_close(prepare.inverse(prepare(PLANES / 255)), PLANES / 255)


def test_gradients_are_true():
    prepare = prepared((1, 3, 2, 2), mean=[1, 2, 3], scale=0.5, crop=True)
    assert torch.autograd.gradcheck(prepare, PLANES[:, :4, :5].double().requires_grad_())


def test_it_is_copied_moved_and_printed():
    prepare = prepared(mean=[10, 20, 30], scale=0.5)
    for twin in pickle.loads(pickle.dumps(prepare)), copy.deepcopy(prepare):
        assert torch.equal(twin(RGB), (BGR - MEAN) / 2)
    assert not prepare.state_dict()
    assert "bgr, 0 to 255, resized to 7x9 with smoothing, mean 10,20,30, scale 0.5" in repr(prepare)
    assert prepare.to("meta", torch.float16)(RGB).is_meta and prepare(RGB).dtype == torch.float16
    assert repr(prepare)
    assert torchcaffe.transform(net().double(), 0)(RGB).dtype == torch.float64


@pytest.mark.slow
def test_it_feeds_a_data_loaders_workers():
    prepare = prepared()
    loader = torch.utils.data.DataLoader([RGB] * 2, 2, collate_fn=prepare, num_workers=1)
    assert torch.equal(next(iter(loader)), BGR.expand(2, -1, -1, -1))


@pytest.mark.slow
@pytest.mark.parametrize("to_onnx", [False, True])
def test_it_exports_with_the_model_at_any_size(to_onnx):
    if to_onnx and not FULL:
        pytest.skip("slow; set TORCHCAFFE_FULL=1")
    model = net((1, 3, 4, 4))
    whole = nn.Sequential(torchcaffe.transform(model, [10, 20, 30], 0.01, crop=True), model).eval()
    free = dict.fromkeys((0, 2, 3), torch.export.Dim.DYNAMIC)
    program = torch.export.export(whole, (torch.stack([PLANES] * 2),), dynamic_shapes=(free,))
    exported = torch.onnx.export(program, verbose=False) if to_onnx else program.module()
    for shape in (3, 3, 21, 10), (2, 3, 8, 13):
        x = torch.randint(256, shape, dtype=torch.uint8)
        got = exported(x)[0] if to_onnx else exported(x)
        torch.testing.assert_close(got, whole(x), atol=1e-4, rtol=0)
