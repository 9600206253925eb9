import os
import signal
import stat
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from dpgrad.accountants import files
from dpgrad.accountants.files import read_start, write_atomically

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.skipif(not files.POSIX, reason="needs modes, locks and pipes")


def save(path, contents=b"new"):
    write_atomically(path, lambda file: file.write(contents))


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("wanted", [0o600, 0o640, 0o666, 0o444])
def test_file_and_its_draft_keep_the_old_permissions(tmp_path, wanted):
    save(tmp_path / "file")
    (tmp_path / "file").chmod(wanted)
    (tmp_path / "link").symlink_to("file")
    while_writing = []
    write_atomically(tmp_path / "link", lambda file: while_writing.append(mode(Path(file.name))))
    assert while_writing == [mode(tmp_path / "file")] == [wanted]
    assert (tmp_path / "link").read_bytes() == b"" and (tmp_path / "link").is_symlink()


def test_new_file_gets_ordinary_permissions(tmp_path):
    save(tmp_path / "ours")
    (tmp_path / "plain").touch()
    assert mode(tmp_path / "ours") == mode(tmp_path / "plain")


def test_draft_stays_while_its_save_runs_and_goes_once_that_is_killed(tmp_path):
    script = (
        "import sys; from dpgrad.accountants.files import write_atomically\n"
        "write_atomically(sys.argv[1], lambda file: (print('writing', flush=True), sys.stdin.read()))"
    )
    command = [sys.executable, "-c", script, tmp_path / "theirs"]
    with subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        assert child.stdout.readline() == b"writing\n"
        (draft,) = tmp_path.iterdir()
        os.utime(draft, (0, 0))
        save(tmp_path / "ours")
        assert draft.exists()
        child.send_signal(signal.SIGKILL)
    os.utime(draft)
    save(tmp_path / "ours")
    assert os.listdir(tmp_path) == ["ours"]


def test_save_within_a_save_leaves_the_outer_draft(tmp_path):
    write_atomically(tmp_path / "outer", lambda file: save(tmp_path / "inner"))
    assert sorted(os.listdir(tmp_path)) == ["inner", "outer"]


@pytest.mark.parametrize("host", ["", "00000000-"], ids=["first release", "another host"])
def test_draft_without_a_visible_lock_goes_only_when_it_is_old(tmp_path, host):
    old, fresh = (tmp_path / f".dpgrad-{host}{digit * 32}.tmp" for digit in "ab")
    users = tmp_path / ".dpgrad-notes.tmp"
    for path, age in ((old, 4000), (fresh, 60), (users, 4000)):
        path.touch()
        os.utime(path, (time.time() - age,) * 2)
    save(tmp_path / "file")
    assert [path.exists() for path in (old, fresh, users)] == [False, True, True]


def test_pipe_is_read_and_one_without_a_writer_is_empty(tmp_path, monkeypatch):
    os.mkfifo(tmp_path / "pipe")
    writer = threading.Thread(target=(tmp_path / "pipe").write_bytes, args=[b"ledger"])
    writer.start()
    assert read_start(tmp_path / "pipe", 100) == b"ledger"
    writer.join()
    monkeypatch.setattr(files, "_PIPE_SECONDS", 0)
    assert read_start(tmp_path / "pipe", 100) == b""
