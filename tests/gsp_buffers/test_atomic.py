import os
import stat

import pytest

from gsp_buffers import write_atomically


@pytest.mark.parametrize("mode", [0o600, 0o400])
def test_atomic_private_file_is_private_while_it_is_written_and_afterwards(tmp_path, mode):
    def write(partial):
        assert not partial.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO)
        partial.write_bytes(b"new")

    path = tmp_path / "file"
    path.touch(mode)
    write_atomically({path: write})
    assert (path.read_bytes(), stat.S_IMODE(path.stat().st_mode)) == (b"new", mode)


def test_atomic_replaces_nothing_if_one_path_is_not_a_regular_file(tmp_path):
    file, pipe = tmp_path / "file", tmp_path / "pipe"
    file.write_bytes(b"old")
    os.mkfifo(pipe)
    with pytest.raises(OSError, match=r"Not a regular file: .*pipe"):
        write_atomically({file: b"new", pipe: b"new"})
    assert (file.read_bytes(), pipe.is_fifo(), sorted(tmp_path.iterdir())) == (b"old", True, [file, pipe])
