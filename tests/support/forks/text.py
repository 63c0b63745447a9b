"""The layers of CTPN, caffe_ocr and crnn.caffe.

Each loop and each gradient in GRADIENTS was checked against caffe_ocr's or crnn.caffe's CPU code.
"""

import itertools
import math

import numpy as np

from ..fork_case import Case, normal, positive
from ..fork_loops import convolve, moments, normalise

SCORES = normal(4, 3, 3)
LABELS = np.array([[1, 2, 0], [2, 0, 2], [0, 0, 0.0]])


def _reversed_within(x, lengths, copies):
    y = x * copies
    for n, length in enumerate(lengths.astype(int)):
        y[:length, n] = x[:length, n][::-1]
    return y


def lstm(x, weight_x, weight_h, bias, goes_on=None, h=0, c=0):
    """The outputs, and the last cells."""
    outputs = []
    for t, step in enumerate(x.reshape(*x.shape[:2], -1)):
        if not (t if goes_on is None else goes_on[t]):
            h = c = np.zeros((len(step), weight_h.shape[1]))
        *gates, new = np.split(step @ weight_x.T + h @ weight_h.T + bias, 4, 1)
        admit, keep, show = (1 / (1 + np.exp(-gate)) for gate in gates)
        c = keep * c + admit * np.tanh(new)
        outputs.append(h := show * np.tanh(c))
    return np.array(outputs), c


def collapsed(path, blank, merge=True):
    return [c for c in ([c for c, _ in itertools.groupby(path)] if merge else path) if c != blank]


def ctc(scores, texts, blank, steps=None):
    """The mean cost, and the diff of their sum, by going through every path."""
    p = np.exp(scores) / np.exp(scores).sum(2, keepdims=True)
    cost, diff = 0, np.zeros_like(scores)
    for n, text in enumerate(texts):
        times = range(len(p) if steps is None else int(steps[n]))
        shares = np.zeros((len(times), p.shape[2]))
        for path in itertools.product(range(p.shape[2]), repeat=len(times)):
            if collapsed(path, blank) == list(text):
                shares[times, path] += p[times, n, path].prod()
        if total := shares[0].sum():
            cost -= math.log(total)
            diff[times, n] = p[times, n] - shares / total
    return cost / len(texts), diff


def _texts(labels, blank):
    return [[c for c in row if c != blank] for row in labels]


def _decoded(scores, blank, merge=True):
    y = np.full((scores.shape[1], len(scores), 1, 1), -1.0)
    for n, path in enumerate(scores.argmax(2).T):
        text = collapsed(path, blank, merge)
        y[n, : len(text), 0, 0] = text
    return y


def _edits(a, b):
    if not (a and b):
        return len(a) + len(b)
    return min(_edits(a[1:], b) + 1, _edits(a, b[1:]) + 1, _edits(a[1:], b[1:]) + (a[0] != b[0]))


def _accuracies(scores, labels):
    read = [collapsed(path, 0) for path in scores.argmax(2).T]
    pairs = [pair for pair in zip(read, _texts(labels, 0), strict=True) if any(pair)]
    errors = sum(_edits(a, b) / max(len(a), len(b)) for a, b in pairs)
    right = sum(a == b for a, b in pairs)
    return np.reshape([1 - errors / len(labels), right / len(labels)], (1, 2, 1, 1))


def dense_block(x, *blobs, training=False):
    """Of two transitions."""

    def stage(x, norm, kernel):
        scale, bias, mean, variance = (blobs[norm + 2 * kind].ravel() for kind in range(1, 5))
        statistics = moments(x) if training else (mean / blobs[-1], variance / blobs[-1])
        active = normalise(x, *statistics, 1e-5, scale, bias).clip(0)
        weight = blobs[kernel][..., ::-1, ::-1]
        return convolve(active, weight, None, stride=1, pad=weight.shape[2] // 2)

    for i in range(2):
        new = stage(stage(x, i, 10 + i), 10 + i, i) if len(blobs) > 11 else stage(x, i, i)
        x = np.concatenate([x, new], 1)
    return x


def _dense(bottleneck, phase):
    def blobs(kernels, channels):
        makers = (normal, normal, normal, positive)
        return [*kernels, *(make(1, size, 1, 1) for make in makers for size in channels)]

    wide = [normal(1, 4 if bottleneck else size, 3, 3) for size in (2, 3)]
    narrow = blobs([normal(4, size, 1, 1) for size in (2, 3)], (4, 4)) if bottleneck else []
    return Case(
        "DenseBlock",
        f"denseblock_param {{ numTransition: 2 growthRate: 1 use_BC: {bottleneck} }}",
        [normal(2, 2, 3, 4)],
        lambda *x: dense_block(*x, training=phase == "train"),
        [*blobs(wide, (2, 3)), *narrow, np.array([1.5])],
        phase=phase,
    )


def _unlearned(kind, settings, bottoms, loop):
    return Case(kind, settings, bottoms, loop, discrete=(0, 1), true_gradient=False)


LSTM_BLOBS = [normal(8, 3), normal(8, 2), normal(8)]
_READ = np.eye(3)[[[1, 2, 0, 1], [1, 2, 0, 0], [0, 1, 0, 1], [2, 0, 0, 2]]] + normal(4, 4, 3) / 16
_TRUTH = np.array([[1, 0, 2], [2, 2, 1], [0, 0, 0], [1, 1, 2.0]])
_COLUMNS = np.array([[0, 1, 1], [1, 1, -1], [-1, -1, -1], [-1, -1, -1.0]])
_MARKERS = np.array([[0, 0, 0], [1, 1, 1], [1, 1, 0], [0, 1, 0.0]])

CASES = {
    "transpose": Case(
        "Transpose",
        "transpose_param { dim: [3, 0, 1, 2] }",
        [normal(2, 3, 1, 4)],
        lambda x: np.moveaxis(x, 3, 0),
    ),
    "reverse": Case("Reverse", "reverse_param { axis: 1 }", [SCORES], lambda x: x[:, ::-1]),
    "reverse_time": Case(
        "ReverseTime",
        "reverse_time_param { copy_remaining: true }",
        [SCORES, np.array([4, 2, 3.0])],
        lambda *x: _reversed_within(*x, True),
        discrete=(1,),
    ),
    "lstm": Case(
        "Lstm", "lstm_param { num_output: 2 }", [SCORES], lambda *x: lstm(*x)[0], LSTM_BLOBS
    ),
    "lstm_markers": Case(
        "Lstm",
        "lstm_param { num_output: 2 }",
        [SCORES[:, :1], np.array([0, 1, 0, 1.0])],
        lambda x, markers, *blobs: lstm(x, *blobs, markers)[0],
        LSTM_BLOBS,
        discrete=(1,),
        true_gradient=False,  # W_h's ignores the markers
    ),
    "dense_block": _dense(False, "test"),
    "dense_block_bottleneck": _dense(True, "test"),
    "dense_block_train": _dense(True, "train"),
    "continuation_indicator": _unlearned(
        "ContinuationIndicator",
        "continuation_indicator_param { time_step: 3 batch_size: 2 }",
        [],
        lambda: np.array([[0, 0], [1, 1], [1, 1.0]]),
    ),
    "ctc_decoder": _unlearned("CTCGreedyDecoder", "", [_READ], lambda x: _decoded(x, 0)),
    "ctc_decoder_repeats": _unlearned(
        "CTCGreedyDecoder",
        "ctc_decoder_param { blank_index: -1 ctc_merge_repeated: false }",
        [_READ],
        lambda x: _decoded(x, 2, False),
    ),
    "ctc_accuracies": _unlearned("CTCGreedyDecoder", "", [_READ, _TRUTH], _accuracies),
    "sequence_accuracy": _unlearned(
        "LabelsequenceAccuracy", "", [_READ.swapaxes(0, 1), _TRUTH], lambda *_: np.array(0.75)
    ),
}
GRADIENTS = {}


def _ctc(name, kind, settings, others, loop):
    block = f"ctc_loss_param {{ {settings} }}"
    options = {"discrete": (1, 2, 3), "true_gradient": False}
    CASES[name] = Case(kind, block, [SCORES, *others], lambda *x: loop(*x)[0], **options)
    GRADIENTS[name] = lambda g, *x: [g * loop(*x)[1]]


_ctc("warp_ctc", "WarpCTCLoss", "", [LABELS], lambda x, labels: ctc(x, _texts(labels, 0), 0))
_ctc(
    "warp_ctc_too_long",
    "WarpCTCLoss",
    "blank_index: 2",
    [np.array([[1, 1, 1], [0, 1, 2], [0, 2, 0.0]])],
    lambda x, labels: ctc(x, _texts(labels, 2), 2),
)
_ctc(
    "warp_ctc_markers",
    "WarpCTCLoss",
    "",
    [_MARKERS, _COLUMNS],
    lambda x, *_: ctc(x, [[1, 2], [2, 2], [2]], 0, [3, 4, 2]),
)
_ctc(
    "warp_ctc_lengths",
    "WarpCTCLoss",
    "blank_index: 2",
    [np.array([3, 4, 2.0]), np.array([2, 1, 1.0]), _COLUMNS],
    lambda x, steps, *_: ctc(x, [[0, 1], [1], [1]], 2, steps),
)
_ctc(
    "crnn_ctc",
    "CtcLoss",
    "alphabet_size: 3 time_step: 4 blank_label: 1",
    [LABELS],
    lambda x, labels: ctc(x, _texts(labels, 1), 1),
)
