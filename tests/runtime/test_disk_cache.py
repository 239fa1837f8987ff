import errno
import logging
import os
import shutil
import stat
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from runtime.failing_disk import fail_in_cache

from torch_tilescale import ArgumentError
from torch_tilescale.__main__ import main
from torch_tilescale.runtime import cache, cache_space

FILES = {"kernel.bin": b"\x00\x01binary", "notes.txt": b"text"}


class Builder:
    calls = 0

    def __call__(self):
        self.calls += 1
        return FILES


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TILESCALE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def warnings(monkeypatch):
    messages = []
    monkeypatch.setattr(
        logging.getLogger(cache.__name__), "warning", lambda text, *a: messages.append(text % a)
    )
    return messages


def assert_whole(entry):
    for name, data in FILES.items():
        assert entry.read(name) == entry.path(name).read_bytes() == data


def test_an_entry_is_built_once(folder):
    build = Builder()
    assert cache.lookup("test", ["key"]) is None
    for _ in range(2):
        entry = cache.cached("test", ["key"], build)
        assert_whole(entry)
    assert build.calls == 1
    assert entry.path("kernel.bin").is_relative_to(folder / f"v{cache.FORMAT_VERSION}")
    assert_whole(cache.lookup("test", ["key"]))


def test_kinds_and_the_parts_of_a_key_are_kept_apart():
    cache.store("test", ["ab", "c"], FILES)
    assert cache.lookup("test", ["a", "bc"]) is None
    assert cache.lookup("other", ["ab", "c"]) is None


def test_store_replaces_and_leaves_earlier_readers_whole():
    old = cache.store("test", ["key"], FILES)
    cache.store("test", ["key"], {"notes.txt": b"new"})
    assert cache.lookup("test", ["key"]).read("notes.txt") == b"new"
    assert_whole(old)


@pytest.mark.parametrize("pattern", ["*kernel.bin", "manifest.json"])
@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.unlink(),
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(path.read_bytes()[:-1]),
        lambda path: path.write_bytes(path.read_bytes().replace(b"bin", b"BIN")),
        lambda path: path.write_bytes(b'{"files": {}}'),
        lambda path: path.write_bytes(b"[1]"),
        lambda path: path.write_bytes(b"\xff\xfe\x00"),
    ],
    ids=["deleted", "emptied", "cut", "changed", "no files", "a list", "not text"],
)
def test_a_damaged_entry_is_rebuilt(folder, pattern, damage):
    build = Builder()
    cache.cached("test", ["key"], build)
    damage(next(folder.rglob(pattern)))
    assert cache.lookup("test", ["key"]) is None
    assert_whole(cache.cached("test", ["key"], build))
    assert_whole(cache.lookup("test", ["key"]))
    assert build.calls == 2


@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
def test_a_failed_build_propagates_and_frees_the_lock(error, warnings):
    def fail():
        raise error

    with pytest.raises(error):
        cache.cached("test", ["key"], fail)
    assert_whole(cache.cached("test", ["key"], Builder()))
    assert not warnings


def test_threads_build_once():
    build = Builder()

    def slowly():
        time.sleep(0.2)
        return build()

    with ThreadPoolExecutor(4) as pool:
        for entry in pool.map(lambda _: cache.cached("test", ["key"], slowly), range(4)):
            assert_whole(entry)
    assert build.calls == 1


def test_the_cache_is_private_whatever_the_umask():
    previous = os.umask(0)
    try:
        cache.store("test", ["key"], FILES)
    finally:
        os.umask(previous)
    folders = [cache.cache_folder(), *cache.cache_folder().glob("**/")]
    assert {stat.S_IMODE(each.stat().st_mode) for each in folders} == {0o700}


@pytest.mark.parametrize("depth", range(3))
def test_a_cache_that_others_can_write_is_not_trusted(warnings, depth):
    planted = cache.store("test", ["key"], {"kernel.bin": b"planted"}).path("kernel.bin")
    planted.parents[depth].chmod(0o777)
    for above in planted.parents[depth + 1 : 3]:
        above.chmod(0o755)
    assert_whole(cache.cached("test", ["key"], Builder()))
    assert len(warnings) == 1 and "other users can write" in warnings[0]


@pytest.mark.parametrize(("function", "code"), [("open", errno.EROFS), ("replace", errno.ENOSPC)])
def test_a_read_only_or_full_cache_works_with_one_warning(
    folder, monkeypatch, warnings, function, code
):
    cache.store("test", ["earlier"], FILES)
    fail_in_cache(monkeypatch, folder, function, code)
    build = Builder()
    for key in ("earlier", "first", "second", "first"):
        assert_whole(cache.cached("test", [key], build))
    assert build.calls == 2
    assert len(warnings) == 1 and "TILESCALE_CACHE_DIR" in warnings[0]
    assert not list(folder.rglob("*.partial"))


def test_a_file_in_place_of_the_folder_works_with_one_warning(folder, warnings):
    folder.write_text("")
    assert_whole(cache.cached("test", ["key"], Builder()))
    assert len(warnings) == 1


def test_an_entry_outlives_a_cleared_cache(folder):
    entry = cache.store("test", ["key"], FILES)
    shutil.rmtree(folder)
    assert_whole(entry)


def test_the_cache_may_be_cleared_during_a_build(folder, warnings):
    cache.cached("test", ["key"], lambda: shutil.rmtree(folder) or FILES)
    assert cache.lookup("test", ["key"]).path("notes.txt").is_relative_to(folder) and not warnings


def test_the_limit_evicts_the_longest_unused_and_never_a_tuning_record(monkeypatch):
    monkeypatch.setenv(cache_space.LIMIT_VARIABLE, "1")
    cache.store(cache_space.TUNING, ["record"], {"data": bytes(2 << 20)})
    for key in ["used", *map(str, range(60))]:
        for entry in cache_space.entries(cache.cache_folder()):  # A file's clock is coarse.
            os.utime(entry.folder, (0, entry.last_used - 1))
        cache.cached("test", [key], lambda: {"data": bytes(30_000)})
        assert cache.lookup("test", ["used"])
        kernels = [
            each for each in cache_space.entries(cache.cache_folder()) if each.kind == "test"
        ]
        assert sum(each.size for each in kernels) <= 1 << 20
    kept = [key for key in range(60) if cache.lookup("test", [str(key)])]
    assert len(kept) > 15 and kept == list(range(60 - len(kept), 60))
    assert cache.lookup(cache_space.TUNING, ["record"])
    assert cache.store("test", ["over the limit"], {"data": bytes(2 << 20)}).path("data").exists()


@pytest.mark.parametrize("text", ["0", "-1", "2G"])
def test_a_bad_limit_is_refused(monkeypatch, text):
    monkeypatch.setenv(cache_space.LIMIT_VARIABLE, text)
    with pytest.raises(ArgumentError, match="must be a positive whole number"):
        cache.store("test", ["key"], FILES)


def test_the_command_shows_and_clears_only_entries(folder, capsys):
    def kinds(*arguments):
        main(["cache", *arguments])
        head, _, _, _, *rows = capsys.readouterr().out.splitlines()
        assert head.startswith(f"{cache.cache_folder()} may hold 4,096 MiB")
        return {row.split()[0]: int(row.split()[1]) for row in rows}

    assert kinds() == kinds("clear") == {"all": 0}
    for kind, key in (("test", "a"), ("test", "b"), (cache_space.TUNING, "c")):
        cache.store(kind, [key], FILES)
    (foreign := cache.cache_folder() / "test/notes").mkdir()
    assert kinds("show") == {"test": 2, "tuning": 1, "all": 3}
    assert kinds("clear") == {"tuning": 1, "all": 1}
    assert kinds("clear", "--tuning") == {"all": 0} and foreign.exists()


def test_hashes_follow_links_and_see_only_source(tmp_path, monkeypatch):
    package, headers = tmp_path / "package", tmp_path / "headers"
    package.mkdir()
    headers.mkdir()
    (package / "csrc").symlink_to(headers)
    monkeypatch.setattr(cache, "PACKAGE_FOLDER", package)
    monkeypatch.setattr(cache, "CSRC_FOLDER", package / "csrc")

    def changed_by(path):
        hashes = (cache.package_hash.__wrapped__, cache.csrc_hash.__wrapped__)
        before = [compute() for compute in hashes]
        path.write_text("new")
        return [compute() != old for compute, old in zip(hashes, before, strict=True)]

    assert changed_by(headers / "tma.cuh") == [True, True]
    assert changed_by(package / "module.py") == [True, False]
    assert changed_by(package / "module.pyc") == [False, False]
