"""Caffe's four commands and its tools."""

import io
import os
import re
import shutil
import signal
import subprocess
import sys
from argparse import ArgumentParser
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import ProcessExitedException

from tests.support.nets import layer, write
from tests.support.reference import MODELS, needs_caffe, needs_shared, run_caffe_tool
from tests.support.training import (
    ask_caffe,
    assert_follows,
    data_layer,
    dense,
    parameters,
    write_net,
    write_solver,
)
from torchcaffe import Net, Solver, UsageError
from torchcaffe.cli import launch, main, run_reporting, train
from torchcaffe.data import DatumDataset
from torchcaffe.formats import read_blob, schema
from torchcaffe.solvers import buckets

from ..support.reference import skip_unless_full

TWO_GPUS = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")


def results(log):
    found = re.findall(r"\] (Batch \d+, \w+ =|Loss:|\w+ =) (\S+)(?: \(\* (\S+) = (\S+) loss)?", log)
    return [row[0] for row in found], [float(value or 0) for row in found for value in row[1:]]


@needs_caffe
@pytest.mark.slow
def test_test_logs_what_caffe_logs(run, tmp_path):
    Net(write_net(tmp_path)).save("net.caffemodel")
    command = "test -model net.prototxt --weights net.caffemodel -iterations=3"
    ours, theirs = results(run(command)), results(run_caffe_tool("caffe", *command.split()))
    assert ours[0] == theirs[0]
    assert len(ours[0]) == 13
    np.testing.assert_allclose(ours[1], theirs[1], rtol=1e-4)


@needs_shared
@pytest.mark.slow
def test_lenet_from_2014_scores_as_in_caffe(run):
    pytest.importorskip("plyvel")
    folder = MODELS / "trained/lenet-v1"
    shutil.copytree(folder / "mnist-test-leveldb", "mnist-test-leveldb")
    files = f"-model {folder}/lenet_test.prototxt -weights {folder}/lenet_iter_10000"
    assert "] accuracy = 0.991\n" in run(f"test {files} -iterations 100")


def test_time_lists_every_layer(run, device, tmp_path):
    write_net(tmp_path)
    log = run(
        "time --model=net.prototxt -iterations 2 -phase TEST" + " -gpu 0" * (device == "cuda")
    )
    assert re.search(r"\]   accuracy\tforward: [\d.e-]+ ms\.", log)
    assert re.search(r"\]       conv\tbackward: [\d.e-]+ ms\.", log)
    assert log.count("forward-backward time") == 2
    assert "Average Forward-Backward" in log


def test_train_takes_caffes_flags(run, device, tmp_path):
    net = write_net(tmp_path)
    extra = layer("Reduction", "label", "extra", 'include { stage: "a" stage: "b" min_level: 2 }')
    net.write_text(net.read_text() + extra)
    write_solver(tmp_path, 'max_iter: 2 display: 1 debug_info: true weights: "absent"')
    Net(net).save("net.caffemodel")
    gpu = " -gpu 0" * (device == "cuda")
    log = run(
        "train -solver=solver.prototxt -weights net.caffemodel -level 2 -stage a,b "
        f"-log_dir . --logtostderr{gpu}"
    )
    assert re.search(r"\]     Train net output #\d: extra = ", log)
    assert re.search(r"\]     \[Forward\] Layer conv, ", log)
    assert "Optimization Done." in next(tmp_path.glob("caffe.log.INFO.*")).read_text()
    assert "Iteration 2, loss" in run(
        f"train -solver solver.prototxt -snapshot solver_iter_2.solverstate{gpu}"
    )
    assert "not both" in run("train -solver solver.prototxt -snapshot a -weights b", expect=1)
    assert "-gpu takes" in run("train -solver solver.prototxt -gpu first", expect=1)


@pytest.fixture
def trains(run, tmp_path):
    write_net(tmp_path)
    write_solver(tmp_path, "max_iter: 1")
    return run


@pytest.mark.parametrize(
    "line",
    [
        "-solver solver.prototxt train",
        "-stage test --nologtostderr -level=0 train -solver solver.prototxt",
        "train -solver solver.prototxt -v 2 --vmodule=net=1 -stderrthreshold=0 -colorlogtostderr",
        "train -solver solver.prototxt -phase= -gpu= -sigint-effect none -logbufsecs 0",
        "--flagfile=flags train",
    ],
)
def test_command_lines_that_gflags_takes(line, trains):
    Path("flags").write_text("# the solver\n\n  --solver=solver.prototxt\r\n")
    assert "] Optimization Done." in trains(line)


@pytest.mark.parametrize("line", ["-version", "train --version", "compute_image_mean -version"])
def test_version(line, capsys):
    with pytest.raises(SystemExit) as stop:
        main(line.split())
    assert (stop.value.code, capsys.readouterr().out.split()[0]) == (0, "torchcaffe")


def test_glogs_flags_hold_for_one_command(trains, monkeypatch):
    train_with = "train -solver solver.prototxt {}".format
    assert trains(train_with("-minloglevel=1")) == ""
    assert "\nOptimization Done." in trains(train_with("-nolog_prefix"))
    assert "] Optimization Done." in trains(train_with(""))
    monkeypatch.setenv("GLOG_minloglevel", "2")
    assert "] Optimization Done." in trains(train_with("-minloglevel 0"))
    assert "warning: absent: no copy of the log" in trains(train_with("-log_dir absent"))


def test_caffe_info_leads_to_the_newest_log_and_replaces_no_file(trains):
    Path("logs").mkdir()
    Path("logs/caffe.INFO").symlink_to("an older log")
    Path("caffe.INFO").write_text("mine")
    Net("net.prototxt").save("first")
    trains("train -solver solver.prototxt -weights first -log_dir logs -log_link .")
    log = Path("logs/caffe.INFO").read_text()
    assert "Finetuning from first" in log and "Optimization Done." in log
    assert Path("caffe.INFO").read_text() == "mine"


def test_test_scores_no_made_up_weights(trains, tmp_path):
    Net("net.prototxt").save("w")
    net = tmp_path / "net.prototxt"
    net.write_text(net.read_text().replace('name: "scores"', 'name: "score"'))
    command = "test -model net.prototxt -iterations 1 -weights="
    assert "do not cover these layers: 'score'" in trains(f"{command}w", expect=1)
    assert "] accuracy = " in trains(f"{command}w --no-strict")
    assert "-weights is empty" in trains(command, expect=1)


def test_a_torch_without_distributed_trains_alone(trains, monkeypatch):
    trains("train -solver solver.prototxt")  # torch's own imports must see the real build
    monkeypatch.setattr(torch.distributed, "is_available", lambda: False)
    monkeypatch.delattr(torch.distributed, "is_initialized")
    assert "Optimization Done." in trains("train -solver solver.prototxt")
    assert run_reporting("train", lambda: launch.run_ranks(print, None, ["cpu", "cpu"])) == 1


@pytest.mark.parametrize(
    ("code", "name", "said"),
    [(-9, "SIGKILL", "rank 1 was ended by SIGKILL.*memory"), (3, None, "code 3"), (1, None, "^$")],
)
def test_a_rank_that_dies_without_a_word_is_reported(code, name, said, monkeypatch, capsys):
    ranks = mock.Mock(processes=[])
    ranks.join.side_effect = ProcessExitedException("", 1, 0, code, name)
    monkeypatch.setattr(launch, "start_processes", lambda *args, **options: ranks)
    assert run_reporting("train", lambda: launch.run_ranks(print, None, ["cpu", "cpu"])) == 1
    assert re.search(said, capsys.readouterr().err)


def test_device_query(run, device):
    if device == "cuda":
        assert torch.cuda.get_device_name(0) in run("device_query -gpu 0")
    else:
        assert "GPU 99" in run("device_query -gpu 99", expect=1)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
@pytest.mark.parametrize(("settings", "flag"), [("solver_mode: GPU", ""), ("", "-gpu all")])
def test_train_falls_back_to_the_cpu(settings, flag, run, tmp_path):
    write_net(tmp_path)
    write_solver(tmp_path, f"max_iter: 1 {settings}")
    assert run(f"train -solver solver.prototxt {flag}").count("running on the CPU") == 1
    assert Path("solver_iter_1.caffemodel").exists()


def test_train_stops_when_the_weights_are_lost(run, tmp_path):
    write_net(tmp_path)
    file = write_solver(tmp_path, "max_iter: 500 display: 100")
    file.write_text(file.read_text().replace("base_lr: 0.1", "base_lr: 1e20"))
    assert "error: solver.prototxt: the loss became NaN" in run(
        "train -solver solver.prototxt", expect=1
    )
    assert not list(tmp_path.glob("*.caffemodel"))


def test_tensorboard_gets_the_logged_curves(run, tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    write_net(tmp_path)
    write_solver(tmp_path, "max_iter: 4 display: 2 test_iter: 1 test_interval: 4", policy="exp")
    log = run("train -solver solver.prototxt --tensorboard curves")
    curves = events.EventAccumulator("curves").Reload()
    rates = {point.step: point.value for point in curves.Scalars("train/lr")}
    assert rates == pytest.approx({0: 0.1, 2: 0.081})
    logged = list(map(float, re.findall(r", loss = (\S+)", log)))
    assert [p.value for p in curves.Scalars("train/total_loss")] == pytest.approx(logged, rel=1e-5)
    assert [point.step for point in curves.Scalars("test/accuracy")] == [0, 4]


def test_only_a_terminal_gets_a_progress_bar(run, tmp_path, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    write_net(tmp_path)
    write_solver(tmp_path, "max_iter: 4 display: 2")
    assert "4/4" not in run("train -solver solver.prototxt")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", Terminal())
    assert main(["train", "-solver", "solver.prototxt"]) == 0
    shown = re.sub(r"\x1b\[[\d;?]*\w", "", sys.stderr.getvalue())
    assert re.search(r"4/4 loss [\d.]+ \S+ left", shown)
    assert "] Iteration 2, lr = 0.1\n" in shown


@pytest.mark.parametrize(
    ("flags", "number", "saved"),
    [
        ("", signal.SIGINT, [3]),
        ("", signal.SIGHUP, [3, 6]),
        ("-sigint_effect snapshot", signal.SIGINT, [3, 6]),
        ("-sigint_effect none", signal.SIGINT, [6]),
        ("-sighup_effect stop", signal.SIGHUP, [3]),
    ],
)
def test_signals_act_as_the_flags_say(flags, number, saved, run, tmp_path, monkeypatch):
    update = Solver.apply_update

    def signalled(solver):
        if solver.iter == 2:
            signal.raise_signal(number)
        update(solver)

    monkeypatch.setattr(Solver, "apply_update", signalled)
    write_net(tmp_path)
    write_solver(tmp_path, "max_iter: 6")
    before = signal.getsignal(number)
    log = run(f"train -solver solver.prototxt {flags}")
    assert sorted(tmp_path.glob("*.solverstate")) == [
        tmp_path / f"solver_iter_{i}.solverstate" for i in saved
    ]
    assert ("stopped early" in log) == (saved == [3])
    assert signal.getsignal(number) is before


def doubled_batch(folder):
    """Write a solver for two ranks, and return the weights of one process with twice the batch."""
    settings = "max_iter: 12 display: 6 iter_size: 2 clip_gradients: 2 weight_decay: 0.01 "
    settings += "test_iter: 2 test_interval: 5 random_seed: 5"
    for batch, name in ((4, "net"), (8, "double")):
        net = write_net(folder, batch, batch_norm=False, name=f"{name}.prototxt")
        net.write_text(net.read_text().replace("batch_size", "shuffle: true batch_size"))
        file = write_solver(folder, settings, "Adam", "step", name, f"{name}_solver")
    solver = Solver(file)
    solver.step(12)
    return parameters(solver.net)


@pytest.mark.slow
def test_two_ranks_under_torchrun_are_one_process_with_twice_the_batch(tmp_path):
    expected = doubled_batch(tmp_path)
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
    ]
    command += [
        "--nproc-per-node=2",
        "-m",
        "torchcaffe",
        "train",
        "-solver",
        tmp_path / "net_solver.prototxt",
    ]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
    assert done.returncode == 0, done.stderr
    assert [done.stderr.count(text) for text in ("Iteration 6, lr", "Snapshotting to")] == [1, 1]
    net = Net(tmp_path / "net.prototxt", tmp_path / "net_solver_iter_12.caffemodel")
    assert_follows(parameters(net), expected, "")


def check_groups_and_overlap(file, device):
    """Runs in each rank's own process."""
    rank = dist.get_rank()
    groups = [dist.new_group(ranks) for ranks in ([0], [1], [0, 1])]
    with pytest.raises(UsageError, match="holds this process"):
        Solver(file, process_group=groups[1 - rank])
    alone = Solver(file, device=device, process_group=groups[rank])
    assert alone.rank == 0
    alone.step(1 + rank)  # an exchange would hang

    solver, events = Solver(file, device=device, process_group=groups[2]), []
    solver.net.after_backward(events.append)
    all_reduce = dist.all_reduce

    def noting(*args, async_op=False, **options):
        events.extend(["exchange"] * async_op)
        return all_reduce(*args, async_op=async_op, **options)

    with mock.patch.object(dist, "all_reduce", noting):
        solver.step(1)
    # Only the second of the two batches exchanges, and it starts before the first layers have run.
    assert len(solver.net.layers) < events.index("exchange") < 2 * len(solver.net.layers) - 4
    assert events.count("exchange") > 2

    text = Path(file).read_text().replace('"step"', '"plateau" plateau_winsize: [1, 1, 1]')
    solver = Solver(write(Path(file).parent, text, name=f"plateau{rank}"), device=device)
    solver.step(8)
    seen = [None, None]
    dist.all_gather_object(seen, (solver.lr, solver.scheduler.plateau, parameters(solver.net)))
    np.testing.assert_equal(*seen)


def stopped_through_rank_1(args, device):
    """Runs in each rank's own process."""
    buckets.FIRST_BUCKET = buckets.BUCKET = 30
    check_groups_and_overlap(args.solver, device)
    update = Solver.apply_update

    def signalled(solver):
        if (solver.rank, solver.iter) == (1, 11):
            os.kill(os.getpid(), signal.SIGINT)
        update(solver)

    Solver.apply_update = signalled
    return train.train(args, device)


@pytest.mark.parametrize("kind", ["cpu", pytest.param("cuda", marks=[TWO_GPUS, pytest.mark.cuda])])
@pytest.mark.slow
def test_the_launcher_runs_a_rank_on_each_device_and_all_stop_together(kind, tmp_path, monkeypatch):
    skip_unless_full(kind, "cpu")
    (tmp_path / "temp é").mkdir()  # where the ranks meet
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "temp é"))
    expected, file = doubled_batch(tmp_path), tmp_path / "net_solver.prototxt"
    file.write_text(file.read_text().replace("max_iter: 12", "max_iter: 40"))
    parser = ArgumentParser()
    train.add_arguments(parser)
    devices = [torch.device(kind, index if kind == "cuda" else None) for index in range(2)]
    assert (
        launch.run_ranks(stopped_through_rank_1, parser.parse_args(["-solver", str(file)]), devices)
        == 0
    )
    net = Net(tmp_path / "net.prototxt", tmp_path / "net_solver_iter_12.caffemodel")
    assert_follows(parameters(net), expected, "")


def stored(folder):
    """A database's records, as its own library reads them."""
    if Path(folder, "data.mdb").exists():
        with (
            pytest.importorskip("lmdb").open(folder, readonly=True) as env,
            env.begin() as transaction,
        ):
            return list(transaction.cursor())
    with pytest.importorskip("plyvel").DB(folder, compression=None) as database:
        return list(database)


@needs_caffe
@pytest.mark.parametrize(
    "flags",
    ["", "-gray --resize_height=5 -resize_width 6 --shuffle=false", "--encoded -backend leveldb"],
)
@pytest.mark.slow
def test_our_database_and_mean_are_caffes_and_it_reads_them(flags, pictures, run, tmp_path):
    backend = "leveldb" if "leveldb" in flags else "lmdb"
    pytest.importorskip("plyvel" if backend == "leveldb" else "lmdb")
    run(f"convert_imageset {flags} ./ list.txt ours")
    run(f"compute_image_mean -backend {backend} ours ours.binaryproto")
    run_caffe_tool("convert_imageset", *flags.split(), "./", "list.txt", "theirs")
    run_caffe_tool("compute_image_mean", "-backend", backend, "theirs", "theirs.binaryproto")
    assert stored("ours") == stored("theirs")
    assert Path("ours.binaryproto").read_bytes() == Path("theirs.binaryproto").read_bytes()
    text = data_layer("ours", 7, backend.upper(), 'mean_file: "ours.binaryproto"')
    (recording,) = ask_caffe(tmp_path, {"prototxt": write(tmp_path, text), "batches": 1})
    images = np.stack([image for image, _ in DatumDataset("theirs")])
    np.testing.assert_array_equal(recording["0/data"], images - read_blob("theirs.binaryproto"))


@pytest.mark.slow
def test_convert_imageset_shuffles_encodes_and_skips(pictures, run):
    pytest.importorskip("lmdb")
    Path("list.txt").write_text(Path("list.txt").read_text() * 5 + "absent.png 3\nlist.txt 1\n")
    log = run("convert_imageset --shuffle -encode_type bmp ./ list.txt db")
    assert "absent.png" in log and "2 of the 37 images were skipped" in log
    images, labels = zip(*DatumDataset("db"), strict=True)
    assert sorted(labels) == sorted([*range(7)] * 5)
    assert list(labels) != [*range(7)] * 5
    np.testing.assert_array_equal(np.stack(images), pictures[list(labels)])
    assert stored("db")[0][1].count(b"BM") >= 1


def test_convert_imageset_leaves_nothing_half_made(pictures, run, tmp_path):
    pytest.importorskip("lmdb")
    sys.modules["cv2"].imwrite("my pictures/5.png", np.zeros((2, 2), np.uint8))
    before = sorted(tmp_path.iterdir())
    assert "5.png" in run("convert_imageset -check_size ./ list.txt db", expect=1)
    assert "must end with a /" in run("convert_imageset . list.txt db", expect=1)
    assert "already exists" in run("convert_imageset ./ list.txt list.txt", expect=1)
    assert sorted(tmp_path.iterdir()) == before


@needs_caffe
@pytest.mark.slow
def test_extract_features_stores_what_caffe_stores(pictures, run, tmp_path):
    run("convert_imageset ./ list.txt db")
    Net(write(tmp_path, data_layer("db", 3), dense("data", "fc", 4))).save("net.caffemodel")
    run("extract_features net.caffemodel net.prototxt fc,data fc,data 3 lmdb")
    run_caffe_tool(
        "extract_features", "net.caffemodel", "net.prototxt", "fc,data", "fc2,data2", 3, "lmdb"
    )
    assert stored("data") == stored("data2")
    for ours, theirs in zip(stored("fc"), stored("fc2"), strict=True):
        a, b = (schema.bvlc().Datum.FromString(record[1]) for record in (ours, theirs))
        assert (ours[0], a.channels, a.height, a.width) == (
            theirs[0],
            b.channels,
            b.height,
            b.width,
        )
        np.testing.assert_allclose(a.float_data, b.float_data, rtol=1e-4, atol=1e-3)
