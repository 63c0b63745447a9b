"""Data layers under forks, damage, other writers and full disks."""

import gc
import multiprocessing
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import threading
from contextlib import contextmanager
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch

from tests.support.nets import define, inputs, layer, write
from tests.support.training import data_layer, datum, hdf5_layer, write_database, write_hdf5
from torchcaffe import CaffeError, FormatError, Net, UsageError
from torchcaffe.data import DatumDataset
from torchcaffe.data.databases import open_database
from torchcaffe.data.lmdb_store import LmdbStore

from .test_data import backend, image_layer, labels, window_layer, write_windows  # noqa: F401

needs_fork = pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def lmdb():
    return pytest.importorskip("lmdb")


def numbered(count, first=0):
    return [datum(np.ones((1, 8, 8), np.uint8), first + index) for index in range(count)]


def in_child(work):
    """What `work` returns in a forked process, or the CaffeError's text."""

    def report():
        try:
            sender.send(work())
        except CaffeError as error:
            sender.send(str(error))

    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=report)
    child.start()
    sender.close()
    try:
        assert receiver.poll(60), "the child hangs"
        result = receiver.recv()
        child.join(60)
        assert child.exitcode == 0
        return result
    finally:
        child.kill()


@contextmanager
def full_disk(size):
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@needs_fork
@pytest.mark.parametrize("kind", ["LMDB", "LEVELDB", "ImageData", "HDF5Data", "WindowData"])
@pytest.mark.slow
def test_parent_and_child_both_go_on_after_a_fork(kind, pictures, tmp_path):
    expected = [index % 7 for index in range(3, 63)]
    if kind == "ImageData":
        text = image_layer("new_height: 128 new_width: 128")
    elif kind == "HDF5Data":
        text = hdf5_layer(write_hdf5(tmp_path, *({"label": [i]} for i in range(7))), 3, "label")
    elif kind == "WindowData":
        text = window_layer(write_windows((0, 1, 4, 6), (7, 3, 10, 8)), "crop_size: 4")
        expected = [0, 0, 0, 0, 5, 5] * 20
    else:
        pytest.importorskip("lmdb" if kind == "LMDB" else "plyvel")
        text = data_layer(write_database("db", numbered(7), kind), 3, kind)
    net = Net(define(text))
    net.forward()
    assert in_child(lambda: labels(net, 20)) == expected
    assert labels(net, 20) == expected


@pytest.mark.slow
def test_a_thread_trains_on_after_the_main_one_returns(pictures, tmp_path):
    write(tmp_path, image_layer())
    script = """if True:
        import threading, torchcaffe
        net = torchcaffe.Net("net.prototxt")
        def work():
            threading.main_thread().join()
            print(sum(int(net.forward()["label"].sum()) for _ in range(14)))
        threading.Thread(target=work).start()"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout == f"{6 * sum(range(7))}\n", result.stderr


def test_batches_come_where_no_thread_can_start(pictures, monkeypatch):
    def refuse(self):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert labels(Net(define(image_layer())), 3) == [0, 1, 2, 3, 4, 5, 6, 0, 1]


@pytest.mark.parametrize("options", [{}, {"lib_version": 1}, {"writemap": True}])
@pytest.mark.slow
def test_an_lmdb_gives_what_liblmdb_gives(options, lmdb):
    """With values in leaves and in overflow pages, three levels, and freed pages."""
    if "lib_version" in options and int(lmdb.__version__.split(".")[0]) < 3:
        pytest.skip("needs LMDB 1.0")
    rng = np.random.default_rng(0)
    with lmdb.open("db", map_size=2**26, sync=False, **options) as env:
        for _ in range(3):
            with env.begin(write=True) as transaction:
                for size in rng.choice([0, 1, 60, 1900, 2100, 9000], 800):
                    transaction.put(rng.bytes(rng.integers(1, 200)), rng.bytes(size))
                for key in list(transaction.cursor().iternext(values=False))[::5]:
                    transaction.delete(key)
        assert env.stat()["depth"] >= 3
        with env.begin() as transaction:
            expected = dict(transaction.cursor())
    database = open_database("db")
    assert list(database.records()) == list(expected.items())
    assert database.keys() == list(expected)
    assert database.values(list(expected)) == list(expected.values())
    with pytest.raises(FormatError, match="has no key"):
        database.values([b"absent"])


@pytest.mark.slow
def test_an_lmdb_may_end_before_its_free_pages_but_not_before_others(lmdb):
    with lmdb.open("db") as env:
        for _ in range(3):
            with env.begin(write=True) as transaction:
                transaction.put(b"kept", numbered(1, 9)[0])
        with env.begin(write=True) as transaction:
            transaction.put(b"passing", bytes(100_000))
            transaction.delete(b"passing")
        assert Path("db/data.mdb").stat().st_size < env.info()["last_pgno"] * env.stat()["psize"]
    assert DatumDataset("db")[0][1] == 9
    os.truncate(Path(write_database("cut", numbered(5000)), "data.mdb"), 400_000)
    with pytest.raises(FormatError, match="cut: .*cut off"):
        Net(define(data_layer("cut", 1)))


@pytest.mark.parametrize("filling", [b"\0", b"\xff", b"\x02", "its neighbour"])
@pytest.mark.slow
def test_no_damaged_page_of_an_lmdb_goes_unnoticed(filling, lmdb):
    file = Path(write_database("db", numbered(300)), "data.mdb")
    with lmdb.open("db") as env:
        size = env.stat()["psize"]
    whole = file.read_bytes()
    for start in range(2 * size if len(filling) > 1 else 0, len(whole), size):
        page = whole[start - size : start] if len(filling) > 1 else filling * size
        file.write_bytes(whole[:start] + page + whole[start + size :])
        with pytest.raises(FormatError, match="db: cannot read.*damaged"):
            list(open_database("db").records())


@pytest.mark.parametrize("side", [8, 50])  # in leaves, and in overflow pages
@pytest.mark.parametrize("place", [0, 0.5, 0.9])
@pytest.mark.slow
def test_a_run_of_zeros_in_an_lmdb_is_an_error(side, place, lmdb):
    records = [datum(np.ones((1, side, side), np.uint8), 1)] * 1500
    file = Path(write_database("db", records), "data.mdb")
    pages = file.stat().st_size // 4096
    with file.open("r+b") as content:
        content.seek(int(pages * place) * 4096)
        content.write(bytes((pages // 10 + 1) * 4096))
    with pytest.raises(FormatError, match="db: "):
        labels(Net(define(data_layer("db", 100))), 15)
    with pytest.raises(FormatError, match="db: "):
        DatumDataset("db").__getitems__(range(1500))


@pytest.mark.slow
def test_an_interrupted_read_of_an_lmdb_leaves_no_answer_for_the_next(lmdb, monkeypatch):
    def interrupt(self):
        raise KeyboardInterrupt

    dataset = DatumDataset(write_database("db", numbered(9)))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(LmdbStore, "_receive", interrupt)
        dataset[1]
    assert [dataset[index][1] for index in (2, 1)] == [2, 1]


@needs_fork
@pytest.mark.slow
def test_an_lmdbs_reader_ends_with_its_dataset_and_no_sooner(lmdb):
    dataset = DatumDataset(write_database("db", numbered(9)))
    reader = dataset._database._store._reader
    assert in_child(lambda dataset=dataset: dataset[8][1]) == 8
    assert reader.poll() is None
    del dataset
    gc.collect()
    assert reader.returncode is not None


def test_reading_an_lmdb_names_its_extra(lmdb, monkeypatch):
    write_database("db", numbered(1))
    monkeypatch.setitem(sys.modules, "lmdb", None)
    with pytest.raises(UsageError, match=r"\[lmdb\] extra"):
        DatumDataset("db")


def test_a_damaged_log_of_a_leveldb_is_not_skipped():
    with pytest.importorskip("plyvel").DB("db", create_if_missing=True) as database:
        for index, value in enumerate(numbered(1000)):
            database.put(b"%08d" % index, value)
    (log,) = Path("db").glob("*.log")
    content = bytearray(log.read_bytes())
    content[40_000] ^= 1
    log.write_bytes(content)
    with pytest.raises(FormatError, match="checksum"):
        DatumDataset("db")


@pytest.mark.slow
def test_a_script_may_open_the_database_that_a_net_reads(backend):  # noqa: F811
    write_database("db", numbered(3000), backend)
    net = Net(define(data_layer("db", 100, backend)))
    found = labels(net, 1)
    opener = sys.modules["lmdb"].open if backend == "LMDB" else sys.modules["plyvel"].DB
    for file in Path("db").iterdir():
        os.utime(file, (1, 1))
    found += labels(net, 14)
    with opener("db"):
        found += labels(net, 15)
    assert found + labels(net, 30) == [*range(3000)] * 2


@pytest.mark.parametrize("mishap", ["remade", "copied over", "cut off"])
@pytest.mark.slow
def test_a_changed_database_gives_its_old_records_or_an_error(mishap, backend):  # noqa: F811
    write_database("db", numbered(3000, 1000), backend)
    net, dataset = Net(define(data_layer("db", 100, backend))), DatumDataset("db")
    pickled = pickle.dumps(dataset)
    if mishap == "remade":
        shutil.rmtree("db")
    if mishap == "copied over":
        other = write_database("other", numbered(3000, 5000), backend)
        shutil.copytree(other, "db", dirs_exist_ok=True, copy_function=shutil.copyfile)
    elif mishap == "cut off":
        for file in Path("db").glob("*db"):
            os.truncate(file, file.stat().st_size // 2)
    else:
        write_database("db", numbered(3000, 5000), backend)
    if (mishap, backend) == ("remade", "LMDB"):  # as in Caffe
        assert labels(net, 60) == [*range(1000, 4000)] * 2
        assert dataset[2999][1] == 3999
    else:
        with pytest.raises(FormatError, match="layer 'data'.*db: cannot read"):
            labels(net, 60)
        with pytest.raises(FormatError, match="db: cannot read"):
            dataset[2999]
    in_a_worker = pickle.loads(pickled)
    with pytest.raises(FormatError, match="db: cannot read"):
        in_a_worker[2999]


@pytest.mark.slow
def test_one_rewritten_record_does_not_slip_in(backend):  # noqa: F811
    dataset = DatumDataset(write_database("db", numbered(3000), backend))
    pickled, record = pickle.dumps(dataset), (b"00002000", numbered(1)[0])
    if backend == "LMDB":
        with sys.modules["lmdb"].open("db") as env:
            for _ in range(3):
                with env.begin(write=True) as transaction:
                    transaction.put(*record)
    else:
        with sys.modules["plyvel"].DB("db") as database:
            database.put(*record)
            database.compact_range(start=b"0", stop=b"1")
    for reader in (dataset, pickle.loads(pickled)):
        with pytest.raises(FormatError, match="db: .*changed or replaced"):
            reader[2000]


@needs_fork
@pytest.mark.slow
def test_leveldb_workers_leave_nothing_behind(tmp_path, monkeypatch):
    pytest.importorskip("plyvel")
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    dataset = DatumDataset(write_database("db", numbered(9), "LEVELDB"))
    before = set(scratch.rglob("*"))
    assert in_child(lambda dataset=dataset: dataset[8][1]) == 8
    assert set(scratch.rglob("*")) == before
    del dataset
    gc.collect()
    assert not list(scratch.iterdir())


def test_a_leveldb_says_that_the_temporary_folder_may_be_full():
    pytest.importorskip("plyvel")
    write_database("db", [os.urandom(20_000)], "LEVELDB")
    with pytest.raises(FormatError, match="db: .*is full"), full_disk(5000):
        DatumDataset("db")


def test_an_hdf5_file_that_was_unreadable_is_tried_again(tmp_path):
    listing = write_hdf5(tmp_path, {"label": [0, 1, 2]}, {"label": [3, 4]})
    net, whole = Net(define(hdf5_layer(listing, 2, "label"))), Path("part1.h5").read_bytes()
    Path("part1.h5").write_bytes(whole[:1000])
    assert labels(net, 1) == [0, 1]
    with pytest.raises(FormatError, match="part1.h5: cannot be read"):
        net.forward()
    Path("part1.h5").write_bytes(whole)
    assert labels(net, 3) == [2, 3, 4, 0, 1, 2]


def output_layer(name="out.h5"):
    return layer("HDF5Output", "data label", "", f'hdf5_output_param {{ file_name: "{name}" }}')


def writer(width=3):
    return Net(define(inputs(data=(2, width), label=(2,)), output_layer()))


def written():
    with h5py.File("out.h5") as file:
        assert (file["data"][...] == file["label"][...]).all()
        return file["label"][::2].ravel().tolist()


@pytest.mark.parametrize("width", [1000, 30_000])
def test_hdf5_output_keeps_its_rows_on_a_full_disk(width):
    def step():
        net.forward(data=torch.full((2, width), len(done)), label=torch.full((2,), len(done)))
        done.append(len(done))

    net, done = writer(width), []
    Path("out.h5").write_text("old")
    with pytest.raises(OSError, match="out.h5"), full_disk(5000):
        step()
    assert [file.read_text() for file in Path().iterdir()] == ["old"]
    with pytest.raises(OSError, match="out.h5"), full_disk(800_000):
        while True:
            step()
    assert written() == done != []
    step()
    assert written() == done
    assert Path("out.h5").stat().st_size < 8 * width * len(done) * 1.05 + 60_000


def test_hdf5_output_overwrites_neither_data_nor_weights(tmp_path):
    listing = write_hdf5(tmp_path, *[{"data": [1, 2], "label": [1, 2]}] * 2)
    Path("link.h5").symlink_to("part1.h5")
    dense = layer("InnerProduct", "data", "y", "inner_product_param { num_output: 1 }")
    Net(define(inputs(data=(1, 1)), dense)).save("weights.h5")
    before = {file: file.read_bytes() for file in Path().iterdir()}
    for name in ("part0.h5", "link.h5", listing, "weights.h5"):
        with pytest.raises(CaffeError, match="also an input|holds weights"):
            Net(define(hdf5_layer(listing, 2, "data label"), output_layer(name))).forward()
    later = [inputs(data=(2,), label=(2,)), output_layer("part1.h5")]
    later.append(hdf5_layer(listing, 2, "/data"))
    with pytest.raises(CaffeError, match="also an input"):
        Net(define(*later)).forward()
    assert {file: file.read_bytes() for file in Path().iterdir()} == before


@pytest.mark.slow
def test_hdf5_output_shares_its_file_with_no_other_writer():
    first, second = writer(), writer()
    first.forward()
    second.forward()
    with pytest.raises(UsageError, match="something else has changed"):
        first.forward()
    with h5py.File("out.h5"), pytest.raises(FormatError, match="close it"):
        second.forward()
    second.forward()
    assert written() == [0, 0]
    if sys.platform == "linux":
        assert "two processes" in in_child(second.forward)
    Path("out.h5").unlink()
    with pytest.raises(UsageError, match="removed"):
        second.forward()
