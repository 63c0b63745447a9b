"""Small detectors, and random settings and inputs for SSD's layers."""

import numpy as np
import torch

import torchcaffe
from torchcaffe import formats

from .nets import conv, inputs, layer


def fields(settings):
    """A dict as prototxt. A list is a repeated field, and a string an enum's value."""
    parts = []
    for name, values in settings.items():
        for value in values if isinstance(values, list) else [values]:
            text = str(value).lower() if isinstance(value, bool) else value
            parts.append(
                f"{name} {{ {fields(value)} }}" if isinstance(value, dict) else f"{name}: {text}"
            )
    return " ".join(parts)


def detection_net(given, settings):
    shapes = {name: values.shape for name, values in given.items()}
    block = fields({"detection_output_param": settings})
    return inputs(**shapes) + layer("DetectionOutput", " ".join(given), "found", block)


def some_of(rng, **choices):
    """One choice for each field, or for a third of them none."""
    picked = {name: values[rng.integers(len(values))] for name, values in choices.items()}
    return {name: value for name, value in picked.items() if rng.random() < 2 / 3}


def random_detection(seed, ties=False):
    """DetectionOutput's bottoms and settings. Some of the boxes are inverted."""
    rng = np.random.default_rng(seed)
    batch, classes, count = rng.integers(1, 4), int(rng.integers(1, 5)), rng.choice([1, 9, 60])
    settings = some_of(
        rng,
        share_location=[True, False],
        background_label_id=[-1, 0, 1],
        code_type=["CORNER", "CORNER_SIZE", "CENTER_SIZE"],
        variance_encoded_in_target=[True, False],
        confidence_threshold=[0, 0.25, 0.5, 0.875],
        keep_top_k=[1, 7, 50],
    )
    nms = some_of(rng, nms_threshold=[0.1, 0.45, 0.8], top_k=[1, 8, 100], eta=[1, 0.9])
    per_prior = 1 if settings.get("share_location", True) else classes
    low = rng.uniform(-0.1, 0.5, (count, 2))
    corners = np.hstack([low, low + rng.uniform(0.2, 0.7, (count, 2))])
    conf = rng.random((batch, count * classes))
    given = {
        "loc": rng.normal(0, 0.4, (batch, count * per_prior * 4)),
        "conf": np.round(conf * 8) / 8 if ties else conf,
        "priors": np.stack([corners, rng.uniform(0.1, 0.3, (count, 4))]).reshape(1, 2, -1),
    }
    given = {name: values.astype(np.float32) for name, values in given.items()}
    return given, {**settings, "num_classes": classes, "nms_param": nms}


def small_ssd(detection="confidence_threshold: 0.3 keep_top_k: 20", nms="top_k: 30", batch=1):
    """Two feature maps and three classes, wired as SSD's generator does."""
    text = inputs(data=(batch, 3, 24, 32))
    text += conv("data", "a", "num_output: 6 kernel_size: 3 stride: 4")
    text += layer("ReLU", "a", "a", "relu_param { negative_slope: 0.1 }", "relu")
    text += conv("a", "b", "num_output: 6 kernel_size: 3 stride: 2 pad: 1")
    scale = "across_spatial: false channel_shared: false scale_filler { value: 3 }"
    text += layer("Normalize", "a", "n", f"norm_param {{ {scale} }}")
    for source, side in (("n", 6), ("b", 12)):
        for head, channels in (("loc", 16), ("conf", 12)):
            name = f"{source}_{head}"
            text += conv(source, name, f"num_output: {channels} kernel_size: 1")
            text += layer("Permute", name, f"{name}_hwc", "permute_param { order: [0, 2, 3, 1] }")
            text += layer("Flatten", f"{name}_hwc", f"{name}_flat")
        sizes = {"min_size": side, "max_size": 2 * side, "aspect_ratio": 2, "clip": False}
        block = fields({"prior_box_param": {**sizes, "variance": [0.1, 0.1, 0.2, 0.2]}})
        text += layer("PriorBox", f"{source} data", f"{source}_priors", block)
    text += layer("Concat", "n_loc_flat b_loc_flat", "loc")
    text += layer("Concat", "n_conf_flat b_conf_flat", "conf")
    text += layer("Concat", "n_priors b_priors", "priors", "concat_param { axis: 2 }")
    text += layer("Reshape", "conf", "logits", "reshape_param { shape { dim: [0, -1, 3] } }")
    text += layer("Softmax", "logits", "chances", "softmax_param { axis: 2 }")
    text += layer("Flatten", "chances", "scores")
    block = (
        "num_classes: 3 share_location: true background_label_id: 0 code_type: CENTER_SIZE "
        f"nms_param {{ nms_threshold: 0.45 {nms} }} {detection}"
    )
    block = f"detection_output_param {{ {block} }}"
    return text + layer("DetectionOutput", "loc scores priors", "found", block)


def write_random_weights(prototxt, path, input_range=1):
    """Seeded weights that keep activations near 1, so that the scores differ from each other."""
    generator, layers = torch.Generator().manual_seed(0), []
    for module in torchcaffe.load(prototxt, device="meta").children():
        blobs = []
        for tensor in module.state_dict().values():
            values = torch.rand(tensor.shape, generator=generator)
            if tensor.dim() > 1:
                spread = (12 / tensor[0].numel()) ** 0.5
                values = (values - 0.5) * spread / input_range
                input_range = 1
            elif module.layer.type == "Convolution" or (module.layer.type == "Scale" and blobs):
                values = (values - 0.5) / 5
            elif module.layer.type == "BatchNorm" and not blobs:
                values = values / 10
            else:
                values = values + 0.5
            blobs.append(formats.StoredBlob(values.numpy()))
        layers.append(formats.StoredLayer(module.name, dict(enumerate(blobs))))
    formats.write_weights(path, formats.StoredWeights(layers))
    return path


def in_ssd_order(padded):
    """OpenCV's detections without their padding, by image, class and score."""
    rows = [row for row in padded.reshape(-1, 7).tolist() if any(row)]
    return np.array(sorted(rows, key=lambda row: (row[0], row[1], -row[2]))).reshape(1, 1, -1, 7)


def random_relative(seed):
    """As `random_detection`, for RefineDet, TextBoxes and TextBoxes++ in turn."""
    given, settings = random_detection(seed, ties=seed % 2)
    rng, kind = np.random.default_rng(seed), seed % 5
    batch, count = len(given["loc"]), given["priors"].shape[2] // 4
    if kind < 2:
        given["coarse_conf"] = np.float32(rng.integers(0, 8, (batch, count * 2)) / 8)
        settings |= some_of(rng, objectness_score=[0.25, 0.5])
    if kind == 1:
        settings["share_location"] = True
        given["loc"], given["coarse_loc"] = np.float32(rng.normal(0, 0.4, (2, batch, count * 4)))
    if kind == 2:
        settings["clip_results"] = True
    if kind > 2:
        settings |= {"use_polygon": kind == 3, "code_type": "CENTER_SIZE"}
        settings["variance_encoded_in_target"] = False
        values = given["loc"].shape[1] // 4 * (12 if kind == 3 else 9)
        given["loc"] = np.float32(rng.normal(0, 0.4, (batch, values)))
    return given, settings
