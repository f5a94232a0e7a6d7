"""The one writer, and the rules for what it may replace."""

import errno
import os
import signal
import struct
import sys
from pathlib import Path

import pytest

from service.tools.files import outputs

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX's modes, links and signals")


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def contents():
    return {each.as_posix(): each.is_file() and each.read_bytes() for each in Path().rglob("*")}


def write(*paths, error=None, **options):
    with outputs.replacing(*paths, **options) as files:
        for file in files:
            file.write(b"new")
        if error:
            raise error


def test_files_are_replaced_together_or_not_at_all():
    Path("a").write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt):
        write("a", "b", error=KeyboardInterrupt)
    with pytest.raises(FileNotFoundError, match="nowhere/b"):
        write("a", "nowhere/b")
    assert contents() == {"a": b"old"}
    write("a", "b")
    assert contents() == {"a": b"new", "b": b"new"}


@posix
def test_a_replaced_file_keeps_its_mode_owner_and_links():
    old = Path("a")
    old.write_bytes(b"old")
    old.chmod(0o640)
    if os.geteuid() == 0:
        os.chown(old, 1234, 5678)
    Path("link").symlink_to("a")
    Path("plain").touch()
    before = old.stat()
    write("link", "fresh")
    after = old.stat()
    assert (after.st_mode, after.st_uid, after.st_gid) == (before.st_mode, *before[4:6])
    assert (old.read_bytes(), Path("link").is_symlink()) == (b"new", True)
    assert Path("fresh").stat().st_mode == Path("plain").stat().st_mode


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's access control lists")
def test_a_replaced_file_keeps_its_access_list():
    """Without the list, its mask would become the permissions of the file's group."""
    # Tag, permissions and id, for the owner, one more user, the group, the mask and all others.
    entries = [(1, 6, -1), (2, 6, os.getuid()), (4, 0, -1), (16, 6, -1), (32, 0, -1)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *each) for each in entries)
    Path("a").touch()
    try:
        os.setxattr("a", "system.posix_acl_access", acl)
    except OSError:
        pytest.skip("this file system has no access control lists")
    write("a")
    assert os.getxattr("a", "system.posix_acl_access") == acl


def test_a_failed_rename_brings_the_old_files_back(monkeypatch):
    def fail_for_the_new_model(source, target):
        if source.name == target.name == "model":
            raise OSError(errno.EIO, "Input/output error")
        os.replace(source, target)  # noqa: PTH105

    for name in ("weights", "model"):
        Path(name).write_bytes(b"old")
    monkeypatch.setattr(Path, "replace", fail_for_the_new_model)
    with pytest.raises(OSError, match="model"):
        write("weights", "model")
    assert contents() == {"weights": b"old", "model": b"old"}


def test_a_full_disk_is_blamed_on_the_output():
    with pytest.raises(OSError, match="No space: 'a'"):
        write("a", error=OSError(errno.ENOSPC, "No space"))


def test_a_folder_is_written_whole_and_changes_no_file(monkeypatch):
    files = {"case/a": b"1", "case/b": b"2", "c": b"3"}
    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", lambda *_: signal.default_int_handler(0, None))
        with pytest.raises(KeyboardInterrupt):
            outputs.write_folder(Path("new/suite"), files)
    assert contents() == {}
    outputs.write_folder(Path("new/suite"), files)
    whole = contents()
    assert {name: whole[f"new/suite/{name}"] for name in files} == files
    Path("new/suite/case/b").unlink()
    with pytest.raises(OSError, match="would be changed"):
        outputs.write_folder(Path("new/suite"), files | {"c": b"4"})
    assert not Path("new/suite/case/b").exists()
    outputs.write_folder(Path("new/suite"), files)
    assert contents() == whole


def test_a_signal_waits_until_the_files_are_in_place(monkeypatch):
    replace = Path.replace
    monkeypatch.setattr(
        Path, "replace", lambda *paths: (signal.raise_signal(signal.SIGINT), replace(*paths))
    )
    with pytest.raises(KeyboardInterrupt):
        write("weights", "model")
    assert contents() == {"weights": b"new", "model": b"new"}
