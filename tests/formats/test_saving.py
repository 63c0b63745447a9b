"""What a save does to the name that it is given."""

import os
import stat

import pytest

import torchcaffe
from torchcaffe import formats
from torchcaffe.formats.files import replacing

from ..support.nets import define, fc, inputs

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX modes and pipes")

NET = define(inputs(x=(1, 2)), fc())
SAVES = {
    "caffemodel": lambda path: torchcaffe.Net(NET).save(path, hdf5=False),
    "hdf5": lambda path: torchcaffe.Net(NET).save(path, hdf5=True),
    "prototxt": lambda path: formats.write_definition(path, NET),
    "blob": lambda path: formats.write_blob(path, [1, 2]),
}
every_save = pytest.mark.parametrize("save", SAVES.values(), ids=SAVES)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@every_save
@pytest.mark.parametrize("before", [0o600, 0o664])
def test_a_file_keeps_its_mode_and_its_link(save, before, tmp_path):
    (file := tmp_path / "file").touch()
    file.chmod(before)
    (tmp_path / "link").symlink_to("file")
    save(tmp_path / "link")
    assert (tmp_path / "link").is_symlink()
    assert file.stat().st_size
    assert mode(file) == before


def test_a_private_file_is_private_while_it_is_written(tmp_path):
    (tmp_path / "file").touch(0o600)
    with replacing(tmp_path / "file") as temporary:
        temporary.write_text("secret")
        assert mode(temporary) == 0o600


def test_a_new_file_gets_the_umasks_mode_whatever_its_writer_does(tmp_path):
    before = os.umask(0o027)
    try:
        with replacing(tmp_path / "file") as temporary:
            temporary.unlink()
            temporary.touch(0o600)
    finally:
        os.umask(before)
    assert mode(tmp_path / "file") == 0o640


def test_root_keeps_the_owner_and_others_respect_a_read_only_file(tmp_path):
    (file := tmp_path / "file").touch(0o444)
    if os.geteuid():
        with pytest.raises(PermissionError, match="file"):
            SAVES["blob"](file)
    else:
        os.chown(file, 1234, 567)
        SAVES["blob"](file)
        assert (file.stat().st_uid, file.stat().st_gid, mode(file)) == (1234, 567, 0o444)


@every_save
@pytest.mark.parametrize("named", [True, False])
def test_a_pipe_gets_the_whole_file(save, named, tmp_path):
    save(tmp_path / "file")
    if named:
        os.mkfifo(pipe := tmp_path / "pipe")
        ends = [os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)]
    else:
        ends = os.pipe()
        pipe = f"/dev/fd/{ends[1]}"
    save(pipe)
    received = os.read(ends[0], 2**16)
    for end in ends:
        os.close(end)
    assert len(received) == (tmp_path / "file").stat().st_size
    assert received[:8] == (tmp_path / "file").read_bytes()[:8]
    assert not named or pipe.is_fifo()


def test_a_folder_is_refused_before_the_work(tmp_path):
    with pytest.raises(IsADirectoryError), replacing(tmp_path):
        pytest.fail("the block ran")
