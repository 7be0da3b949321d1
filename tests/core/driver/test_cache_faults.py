"""Each test really causes its fault."""

import os
import pathlib
import shlex
import shutil
import signal
import stat
import subprocess

import pytest
import toy

import tilecore
from tilecore import cache

pytestmark = pytest.mark.usefixtures("site")

PRIVATE_MOUNTS = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
COMPILE = """
    import warnings
    def build(value):
        with warnings.catch_warnings(record=True) as caught:
            kernel = tilecore.compile(toy.fill(value), target="toy")
        assert f"fill(Out, {value}.0)".encode() in kernel.binary
        print(kernel.report.cache_hit, *(str(warning.message).rpartition(": ")[2] for warning in caught))
"""


def build(value=1):
    kernel = tilecore.compile(toy.fill(value), target="toy")
    assert f"fill(Out, {value}.0)".encode() in kernel.binary
    return kernel


def files():
    return [pathlib.Path(entry.path) for entry in cache.entries()]


def mounted(*arguments):
    """A prefix that runs a command with something mounted over the cache, seen by that command alone."""
    os.makedirs(cache.root(), exist_ok=True)
    prefix = [*PRIVATE_MOUNTS, shlex.join(["mount", *arguments, cache.root()]) + ' && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"], capture_output=True, timeout=30).returncode:
        pytest.skip("needs a private mount namespace")
    return prefix


def test_a_kill_in_mid_write_costs_a_recompile(site):
    die_after_500_bytes = """
        import resource, signal
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))
        tilecore.compile(toy.fill(), target="toy")
    """
    process = site.start(die_after_500_bytes)
    process.communicate(timeout=120)
    [partial] = files()
    assert (process.returncode, partial.suffix, partial.stat().st_size) == (-signal.SIGXFSZ, ".partial", 500)
    os.utime(partial, (1, 1))
    assert [build().report.cache_hit, build().report.cache_hit] == [False, True]
    assert not partial.exists()


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:20],
        lambda data: data[:-1],
        lambda data: data + b"\0",
        lambda data: bytes(len(data)),
        lambda data: data[:8] + b"\x09" + data[9:],
        lambda data: data.replace(b"level 0", b"level 1", 1),
        lambda data: data[:-5] + bytes([data[-5] ^ 1]) + data[-4:],
    ],
)
def test_a_damaged_entry_is_a_miss_and_is_replaced(damage):
    original = build()
    [entry] = files()
    entry.write_bytes(damage(entry.read_bytes()))
    again = build()
    assert not again.report.cache_hit and again.binary == original.binary
    assert build().report.cache_hit


def test_another_kernels_entry_is_not_taken_for_this_one():
    keys = [build(value).report.cache_key for value in (1, 2)]
    one, two = (next(file for file in files() if file.stem == key) for key in keys)
    shutil.copy(one, two)
    assert not build(2).report.cache_hit


def test_a_pipe_in_an_entrys_place_is_a_miss():
    build()
    [entry] = files()
    entry.unlink()
    os.mkfifo(entry)
    assert [build().report.cache_hit, build().report.cache_hit] == [False, True]


def test_a_pickle_in_the_cache_is_never_run(tmp_path):
    build()
    files()[0].write_bytes(f"cos\nmkdir\n(V{tmp_path / 'ran'}\ntR.".encode())
    assert not build().report.cache_hit and not (tmp_path / "ran").exists()


def test_a_full_disk_costs_a_recompile(site):
    code = COMPILE + "    build(1); build(1); print(tilecore.cache.entries())"
    output = site.run(code, mounted("-t", "tmpfs", "-o", "size=16k", "none"), TOY_REPEAT=1000)
    assert output.splitlines() == ["False No space left on device"] * 2 + ["[]"]


def test_a_read_only_disk_still_serves_what_it_holds(site):
    site.run(COMPILE + "    build(1)")
    output = site.run(COMPILE + "    build(1); build(2)", mounted("--bind", "-o", "ro", cache.root()))
    assert output.splitlines() == ["True", "False Read-only file system"]


def test_a_cache_folder_that_cannot_exist_costs_a_recompile(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TILECORE_CACHE_DIR", str(tmp_path / "file" / "cache"))
    with pytest.warns(cache.CacheWarning, match="Not a directory"):
        assert not build().report.cache_hit


def test_sixteen_processes_at_once_read_write_and_evict(site, tmp_path):
    gate = tmp_path / "gate"
    code = f"""{COMPILE}
    import os, time
    tilecore.compile
    print("ready", flush=True)
    while not os.path.exists({str(gate)!r}):
        time.sleep(0.05)
    for step in range(24):
        build(step // 2 % 6)
    """
    processes = [site.start(code, PYTHONHASHSEED=n, TOY_REPEAT=200, TILECORE_CACHE_SIZE="120K") for n in range(16)]
    try:
        assert [process.stdout.readline() for process in processes] == ["ready\n"] * 16
    finally:
        gate.touch()
    results = [process.communicate(timeout=200) for process in processes]
    assert [(process.returncode, errors) for process, (_, errors) in zip(processes, results, strict=True)] == [
        (0, "")
    ] * 16
    assert {line for output, _ in results for line in output.splitlines()} == {"True", "False"}
    assert 0 < sum(file.stat().st_size for file in files()) <= 120 << 10
    assert {file.suffix for file in files()} == {".kernel"}


def test_the_least_recently_used_entry_goes_first(monkeypatch):
    for value in (1, 2, 3):
        build(value)
        os.utime(files()[-1], (value, value))
    monkeypatch.setenv("TILECORE_CACHE_SIZE", str(sum(file.stat().st_size for file in files())))
    pathlib.Path(cache.root(), "ledger", "shards").unlink()  # which knows nothing of the times set above
    assert build(1).report.cache_hit
    build(4)
    assert [build(value).report.cache_hit for value in (1, 3, 4, 2)] == [True, True, True, False]


def test_the_limit(monkeypatch):
    assert cache.limit() == 2 << 30
    for text, size in {"500M": 500 << 20, "1.5 GiB": 3 << 29, "64kb": 64 << 10, "0": 0}.items():
        monkeypatch.setenv("TILECORE_CACHE_SIZE", text)
        assert cache.limit() == size
    build()
    assert not os.path.exists(cache.root())
    monkeypatch.setenv("TILECORE_CACHE_SIZE", "plenty")
    with pytest.raises(tilecore.TileError, match="such as 500M"):
        build()


def test_the_cache_can_be_switched_off():
    build()
    tilecore.disable_cache()
    try:
        assert not build().report.cache_hit
    finally:
        tilecore.enable_cache()
    assert build().report.cache_hit


def test_the_folder_is_private_to_its_user():
    build()
    [entry] = files()
    entry.parents[1].chmod(0o777)
    build()
    assert [stat.S_IMODE(path.stat().st_mode) for path in (entry, *entry.parents[:3])] == [0o600, 0o700, 0o700, 0o700]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file to another user")
def test_what_belongs_to_another_user_is_not_read():
    build()
    [entry] = files()
    os.chown(entry, 12345, -1)
    assert not build().report.cache_hit
    os.chown(entry, 12345, -1)
    os.chown(entry.parents[1], 12345, -1)
    with pytest.warns(cache.CacheWarning, match="belongs to another user"):
        assert not build().report.cache_hit


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_a_cache_that_root_made_serves_other_users(monkeypatch):
    build()
    [entry] = files()
    monkeypatch.setattr(os, "geteuid", lambda: 12345)
    assert build().report.cache_hit
    entry.chmod(0o666)
    with pytest.warns(cache.CacheWarning, match="belongs to another user"):
        assert not build().report.cache_hit


def test_a_write_looks_at_few_entries_even_when_the_cache_is_full(monkeypatch):
    seen, real = [], cache._listed
    monkeypatch.setattr(cache, "_listed", lambda folder: seen.extend(found := real(folder)) or found)
    monkeypatch.setenv("TILECORE_CACHE_SIZE", "60000")
    for number in range(900):
        seen.clear()
        cache.write(str(number), bytes(100))
        assert len(seen) < 60
    assert len(files()) == 600 and cache.read("899") and not cache.read("0")


def test_a_hit_keeps_an_entry_that_the_ledger_takes_for_the_oldest(monkeypatch):
    monkeypatch.setenv("TILECORE_CACHE_SIZE", "300")
    for key in "abc":
        cache.write(key, bytes(100))
    os.utime(next(file for file in files() if file.stem == "a"), (2e9, 2e9))
    cache.write("d", bytes(100))
    assert len(files()) == 3 and cache.read("a")


def test_an_answer_is_remembered_for_its_question_unless_it_is_damaged():
    assert [cache.remembered(*pair) for pair in (("q", lambda: "1"), ("q", None), ("r", lambda: "2"))] == [
        "1",
        "1",
        "2",
    ]
    for file in pathlib.Path(cache.root(), "answers").iterdir():
        file.write_bytes(file.read_bytes()[:-1] + b"7")
    assert cache.remembered("q", lambda: "3") == "3"


@pytest.mark.parametrize("ledger", [b"", b"\xff\x00", bytes(32 + 4096)])
def test_a_damaged_ledger_is_counted_again(monkeypatch, ledger):
    for key in "abc":
        cache.write(key, bytes(100))
    pathlib.Path(cache.root(), "ledger", "shards").write_bytes(ledger)
    monkeypatch.setenv("TILECORE_CACHE_SIZE", "250")
    cache.write("d", bytes(100))
    assert len(files()) == 2
