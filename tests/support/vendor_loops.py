"""Plain loops for the layers of Synopsys' Caffe and of Intel's training toolbox.

They gave the same numbers as those forks' own CPU code, as did all the draws but ScaleFilter's.
"""

import math

import numpy as np

from . import fork_loops as loops
from . import ssd_loops as ssd

f32 = np.float32


def same_sides(size, kernel, stride):
    """TensorFlow's padding before and after an axis."""
    total = max(kernel - (size % stride or stride), 0)
    return total // 2, total - total // 2


def convolve(x, weight, bias, sides, stride, dilation, group):
    """`sides` has what comes before and after the rows, then the columns. None is "SAME"."""
    kernel = weight.shape[2:]
    if sides is None:
        sides = [same_sides(x.shape[2 + i], kernel[i], stride[i]) for i in (0, 1)]
        sizes = [math.ceil(x.shape[2 + i] / stride[i]) for i in (0, 1)]
    else:
        spans = [x.shape[2 + i] + sum(sides[i]) - dilation * (kernel[i] - 1) - 1 for i in (0, 1)]
        sizes = [spans[i] // stride[i] + 1 for i in (0, 1)]
    y = np.zeros((len(x), len(weight), *sizes)) + bias[:, None, None]
    for o, row, column, i, j in np.ndindex(len(weight), *sizes, *kernel):
        r = row * stride[0] - sides[0][0] + i * dilation
        c = column * stride[1] - sides[1][0] + j * dilation
        if 0 <= r < x.shape[2] and 0 <= c < x.shape[3]:
            first = o // (len(weight) // group) * weight.shape[1]
            y[:, o, row, column] += x[:, first : first + weight.shape[1], r, c] @ weight[o, :, i, j]
    return y


def deconvolve(x, weight, bias, sides, stride):
    kernel = weight.shape[2:]
    sizes = [stride[i] * (x.shape[2 + i] - 1) + kernel[i] - sum(sides[i]) for i in (0, 1)]
    y = np.zeros((len(x), len(bias), *sizes)) + bias[:, None, None]
    for row, column, i, j in np.ndindex(*x.shape[2:], *kernel):
        r, c = row * stride[0] - sides[0][0] + i, column * stride[1] - sides[1][0] + j
        if 0 <= r < sizes[0] and 0 <= c < sizes[1]:
            y[:, :, r, c] += x[:, :, row, column] @ weight[:, :, i, j]
    return y


def pool(x, method, kernel, stride, sides, round_up):
    shape = x.shape[2:]
    if sides is None:
        sides = [same_sides(*axis) for axis in zip(shape, kernel, stride, strict=True)]
        sizes = [math.ceil(shape[i] / stride[i]) for i in (0, 1)]
    else:
        rounding = math.ceil if round_up else math.floor
        sizes = [rounding((shape[i] + sum(sides[i]) - kernel[i]) / stride[i]) + 1 for i in (0, 1)]
        if np.any(sides):
            sizes = [
                n - ((n - 1) * stride[i] >= shape[i] + sides[i][0]) for i, n in enumerate(sizes)
            ]
    y = np.zeros((*x.shape[:2], *sizes))
    for row, column in np.ndindex(*sizes):
        top, left = row * stride[0] - sides[0][0], column * stride[1] - sides[1][0]
        bottom = min(top + kernel[0], shape[0] + sides[0][1])
        right = min(left + kernel[1], shape[1] + sides[1][1])
        window = x[:, :, max(top, 0) : bottom, max(left, 0) : right]
        cells = (bottom - top) * (right - left) if method == "AVE" else window[0, 0].size
        y[:, :, row, column] = window.max((2, 3)) if method == "MAX" else window.sum((2, 3)) / cells
    return y


def limit(value, slope, relu6, maximum, minimum):
    value = value if value > 0 else slope * value
    value = min(value, 6) if relu6 else value
    value = min(value, maximum) if maximum > 0 else value
    return max(value, minimum) if minimum else value


def _position(cell, before, after, flag):
    step = f32(before) / f32(after)
    if flag == "align_corners":
        return f32(cell) * (f32(before - 1) / f32(after - 1) if after > 1 else step)
    if flag == "pytorch_half_pixel" and after == 1:
        return f32(0)
    return (f32(cell) + f32(0.5)) * step - f32(0.5) if flag else f32(cell) * step


def resize(x, first_axis, sizes, flag, linear):
    for axis, after in enumerate(sizes, first_axis):
        before, slices = x.shape[axis], []
        for cell in range(after):
            at, share = _position(cell, before, after, flag), 0
            if linear:
                share = float(at - np.floor(at))
            elif flag == "align_corners":
                at = loops.c_round(at)
            elif flag == "half_pixel_centers":
                at = (f32(cell) + f32(0.5)) * (f32(before) / f32(after))
            low, high = (x.take(int(f(at)), axis, mode="clip") for f in (np.floor, np.ceil))
            slices.append(low + (high - low) * share)
        x = np.stack(slices, axis)
    return x


def depth_to_space(x, side, order):
    x = x.transpose(0, 3, 1, 2) if order == "NHWC" else x
    channels = x.shape[1] // side**2
    y = np.zeros((len(x), channels, x.shape[2] * side, x.shape[3] * side))
    for c, i, j in np.ndindex(channels, side, side):
        source = (c * side + i) * side + j if order == "CRD" else (i * side + j) * channels + c
        y[:, c, i::side, j::side] = x[:, source]
    return y.transpose(0, 2, 3, 1) if order == "NHWC" else y


def space_to_batch(x, block, paddings):
    x = np.pad(x, [(0, 0), *paddings, (0, 0)])
    return np.concatenate([x[:, i :: block[0], j :: block[1]] for i, j in np.ndindex(*block)])


def batch_to_space(x, block, crops):
    parts = np.split(x, math.prod(block))
    y = np.zeros((len(parts[0]), x.shape[1] * block[0], x.shape[2] * block[1], x.shape[3]))
    for part, (i, j) in zip(parts, np.ndindex(*block), strict=True):
        y[:, i :: block[0], j :: block[1]] = part
    (top, bottom), (left, right) = crops
    return y[:, top : y.shape[1] - bottom, left : y.shape[2] - right]


def converted_priors(cells, image, order, smallest, largest, ratios, clip, yx_order):
    """`order` is "tf", "keras" or "ssd". With "listed", the sizes are widths and heights."""
    inverses, boxes = [1 / ratio for ratio in ratios], []
    flipped = ratios + inverses if order == "keras" else np.ravel([ratios, inverses], "F")
    for small, large in zip(smallest, largest, strict=True):
        square = (small, small, 0.05 if (order, small) == ("tf", 60) else 0)
        larger = (math.sqrt(small * large), math.sqrt(small * large), 0)
        others = [(small * ratio**0.5, small / ratio**0.5, 0) for ratio in flipped]
        boxes += {
            "ssd": [square, larger, *others],
            "tf": [square, *others, larger],
            "keras": [larger, square, *others],
            "listed": [(small, large, 0)],
        }[order]
    corners = []
    for row, column in np.ndindex(*cells):
        for width, height, inset in boxes:
            centre = np.array([(column + 0.5) / cells[1], (row + 0.5) / cells[0]])
            reach = np.array([width / image[1], height / image[0]]) / 2 - inset
            for corner in (centre - reach, centre + reach):
                corners += list(corner[::-1] if yx_order else corner)
    corners = np.clip(corners, 0, 1) if clip else corners
    return np.array([[corners, np.resize([0.1, 0.1, 0.2, 0.3], len(corners))]])


def unjoined_detections(*bottoms, **settings):
    *heads, priors = bottoms
    scores, offsets = heads[: len(heads) // 2], heads[len(heads) // 2 :]
    conf = np.concatenate([x.transpose(0, 3, 2, 1).reshape(len(x), -1) for x in scores], 1)
    loc = np.concatenate([x.transpose(0, 2, 3, 1).reshape(len(x), -1) for x in offsets], 1)
    return ssd.detections(loc, conf, priors, **settings)


def extended_detections(loc, conf, priors, **settings):
    """The scores must all differ, as they tell where a row is from."""
    rows = []
    for row in ssd.detections(loc, conf, priors, 2, **settings)[0, 0]:
        scores = conf[int(row[0])].reshape(*loc.shape[1:3], -1, 2)[..., 1]
        place = np.argwhere(scores == row[2])[0, ::-1] if row[1] == 1 else [-1] * 3
        rows.append([*row, *place])
    return np.array([[rows]])
