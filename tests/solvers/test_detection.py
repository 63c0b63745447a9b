"""The forks' `eval_type: "detection"`."""

import re

import numpy as np
import pytest

from tests.support.nets import inputs, layer, write
from tests.support.training import dense, hdf5_layer, write_hdf5, write_solver
from torchcaffe import Net, ShapeError, Solver, UnsupportedError
from torchcaffe.solvers.detection import AP_VERSIONS


def by_the_rule(rows, label, version):
    truths = sum(row[2] for row in rows if row[0] == -1 and row[1] == label)
    found = [row for row in rows if row[0] != -1 and row[1] == label and (row[3] or row[4])]
    points, true = [], 0
    for rank, row in enumerate(sorted(found, key=lambda row: -row[2]) if truths else (), 1):
        true += row[3]
        points.append((float(np.float32(true) / np.float32(truths)), true / rank))
    if version.endswith("point"):
        steps = int(version[:-5]) - 1
        cuts = [step / steps for step in range(steps + 1)]
        return np.mean([max([p for r, p in points if r >= cut], default=0) for cut in cuts])
    total = before = 0
    for index, (recall, precision) in enumerate(points):
        best = max(p for _, p in points[index:]) if version == "MaxIntegral" else precision
        total, before = total + best * (recall - before), recall
    return total


def scoring(folder, settings, batches):
    """A solver whose test net's output is each of the batches in turn."""
    net = inputs(rows=(1, 1, 1, 5))
    text = f"net_param {{ {net} }} test_iter: {len(batches)} test_interval: 1 {settings}"
    solver, coming = Solver(write(folder, text)), iter(batches)
    blob = solver.test_nets[0].blobs["rows"]

    def feed(index):
        blob.reshape((rows := np.float32(next(coming))).shape)
        blob.data = rows

    solver.test_nets[0].after_forward(feed)
    return solver


@pytest.mark.parametrize("version", AP_VERSIONS)
def test_each_kind_of_precision_against_a_plain_loop(version, tmp_path, capsys):
    """Class 1 reaches recalls of 0.7 and 0.9, 2 has no truths, and 4 no detections. Scores tie."""
    rng = np.random.default_rng(0)
    outcomes = {1: [(1, 0)] * 9 + [(0, 1)] * 12 + [(0, 0)] * 3, 2: [(0, 1)] * 2}
    outcomes[3] = [(1, 0)] * 3 + [(0, 1)] * 4
    found = [(0, c, rng.integers(9) / 8, *pair) for c, pairs in outcomes.items() for pair in pairs]
    found = rng.permutation(found).tolist()
    counts = [[-1, label, truths, -1, -1] for label, truths in enumerate([5, 0, 2, 1], 1)]
    batches = [counts + found[:20], counts + found[20:]]
    shaped = [[[batches[0]]], batches[1]]  # as SSD lays them out, and as Cascade R-CNN does
    settings = f'eval_type: "detection" ap_version: "{version}" show_per_class_result: true'
    solver, recorded = scoring(tmp_path, settings, shaped), {}
    solver.add_recorder(lambda name, value, _: recorded.update({name: value}))
    mean = float(solver.test()["rows"])

    expected = [by_the_rule(batches[0] + batches[1], label, version) for label in (1, 2, 3, 4)]
    assert [mean, recorded["test/rows"]] == pytest.approx([np.mean(expected)] * 2, rel=1e-6)
    lines = re.findall(r"\] (.*) (\S+)\n", capsys.readouterr().err)[1:]
    assert [text for text, _ in lines] == [
        *(f"class{label}:" for label in (1, 2, 3)),
        "Missing true_pos for label:",
        "    Test net output #0: rows =",
    ]
    assert [float(n) for _, n in lines] == pytest.approx([*expected[:3], 4, mean], rel=1e-5)


def test_a_test_without_detections_scores_zero(tmp_path, capsys):
    solver = scoring(tmp_path, 'eval_type: "detection"', [[[[[-1, 1, 3, -1, -1]]]]])
    assert solver.test() == {"rows": 0}
    assert "Test net output #0: rows = 0\n" in capsys.readouterr().err


def test_an_output_of_another_kind_is_named(tmp_path):
    with pytest.raises(ShapeError, match="'rows' has shape.*rows of 5"):
        scoring(tmp_path, 'eval_type: "detection"', [np.zeros((1, 1, 5, 7))]).test()
    with pytest.raises(ShapeError, match='set eval_type: "detection"'):
        scoring(tmp_path, "", [np.zeros((1, 1, rows, 5)) for rows in (1, 2)]).test()


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ('eval_type: "Detection"', "net.prototxt: eval_type .*did you mean 'detection'"),
        ('eval_type: "detection" ap_version: "12point"', "net.prototxt: ap_version .*'11point'"),
    ],
)
def test_unknown_kinds_are_refused_before_training(settings, complaint, tmp_path):
    with pytest.raises(UnsupportedError, match=complaint):
        scoring(tmp_path, settings, [])


def test_the_test_command_knows_detection_evaluates_rows(tmp_path, run):
    """Of two truths, the first and third detections find one each: precisions of 1 and 2/3."""
    boxes = [[0.1, 0.1, 0.3, 0.3], [0.4, 0.4, 0.5, 0.5], [0.6, 0.6, 0.9, 0.9]]
    found = [[0, 1, score, *box] for score, box in zip((0.9, 0.8, 0.7), boxes, strict=True)]
    truths = [[0, 1, index, *box, 0] for index, box in enumerate(boxes[::2])]
    arrays = {"found": np.float32([[found]]), "truths": np.float32([[truths]])}
    settings = "detection_evaluate_param { num_classes: 2 background_label_id: 0 }"
    net = write(
        tmp_path,
        hdf5_layer(write_hdf5(tmp_path, arrays), 1, "found truths"),
        layer("DetectionEvaluate", "found truths", "detection_eval", settings),
        dense("truths", "other", 1),
    )
    Net(net).save(tmp_path / "net.caffemodel")
    command = "test -model net.prototxt -weights net.caffemodel -iterations 1"
    for flag, expected in (("", (6 + 5 * 2 / 3) / 11), ("-ap_version Integral", (1 + 2 / 3) / 2)):
        log = run(f"{command} {flag}")
        assert f"class1: {expected:g}\n" in log
        assert f"Test net output #0: detection_eval = {expected:g}\n" in log
        assert "Batch 0, other = " in log and "Batch 0, detection_eval" not in log


def test_only_commands_and_those_who_ask_write_results(tmp_path, run):
    (tmp_path / "labels").write_text('item { name: "none" label: 0 } item { name: "cat" label: 1 }')
    (tmp_path / "sizes").write_text("picture 100 100\n")
    priors = [[[0.25, 0.25, 0.5, 0.5], [0.1] * 4]]
    arrays = {"loc": [[0] * 4], "conf": [[0.25, 0.75]], "priors": priors}
    saving = 'output_directory: "out" output_format: "VOC" label_map_file: "labels"'
    settings = "num_classes: 2 nms_param { nms_threshold: 0.5 } code_type: CENTER_SIZE"
    settings += f' save_output_param {{ {saving} name_size_file: "sizes" }}'
    source = write_hdf5(tmp_path, {name: np.float32(x) for name, x in arrays.items()})
    net = write(
        tmp_path,
        hdf5_layer(source, 1, "loc conf priors"),
        layer(
            "DetectionOutput", "loc conf priors", "out", f"detection_output_param {{ {settings} }}"
        ),
    )
    Net(net).save(tmp_path / "net.caffemodel")
    file = write_solver(tmp_path, "max_iter: 0 test_iter: 1 test_interval: 1")
    Solver(file).test()
    assert not (tmp_path / "out").exists()
    for write_them in (
        Solver(file, write_results=True).test,
        lambda: run("train -solver solver.prototxt"),
        lambda: run("test -model net.prototxt -weights net.caffemodel -iterations 1"),
    ):
        write_them()
        assert (tmp_path / "out/cat.txt").read_text() == "picture 0.75 25 25 50 50\n"
        (tmp_path / "out/cat.txt").unlink()
