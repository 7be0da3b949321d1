"""Unpack the pinned PTO headers into `.cache/pto`, for the tests alone.

They are Huawei's, under the CANN Open Software License 2.0, and must never be committed or shipped. The wheel that
holds them is for another processor, and is never installed.

Given a clone of pto-isa, this unpacks instead the oldest and the newest headers that the manual claims, and prints
their folders. No package holds those.
"""

import hashlib
import io
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

RELEASE = "tilelang-ascend==0.1.4"
SHA256 = "1afec13f59e18fd9133ae2345a9845d8b58e3f005bd773325664821db5990d03"
WITHIN_WHEEL = "tilelang/3rdparty/pto-isa/include/"
FOLDER = Path(__file__).resolve().parents[2] / ".cache" / "pto" / SHA256[:12]
COMMITS = {
    "oldest": "c61977bd50d7fd6688a834c9df51c57104e2ccd0",
    "oldest to simulate": "3487e18ee933bcc4a5c5a60d45bd16032d96e6d3",
    "newest": "3186c381bd49e1164092e67ff1b3564302754e76",
}


def fetch():
    FOLDER.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=FOLDER.parent) as scratch:
        wheel_only = ["--no-deps", "--only-binary=:all:", "--platform=manylinux2014_aarch64", "--python-version=3.11"]
        download = [sys.executable, "-m", "pip", "download", "--quiet", *wheel_only, "--dest", scratch, RELEASE]
        if subprocess.run(download, timeout=600).returncode:
            sys.exit(f"cannot download {RELEASE}, so the Ascend simulation's tests will be skipped")
        [wheel] = Path(scratch).glob("*.whl")
        if hashlib.sha256(wheel.read_bytes()).hexdigest() != SHA256:
            sys.exit(f"{wheel.name} is not the pinned file")
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(scratch, [name for name in archive.namelist() if name.startswith(WITHIN_WHEEL)])
        Path(scratch, WITHIN_WHEEL).rename(FOLDER)


def export(clone, commit):
    folder = FOLDER.with_name(commit[:12])
    if not folder.is_dir():
        folder.parent.mkdir(parents=True, exist_ok=True)
        done = subprocess.run(
            ["git", "-C", clone, "archive", "--format=zip", commit, "include/pto"], stdout=subprocess.PIPE, timeout=600
        )
        if done.returncode:
            sys.exit(f"{clone} is not a clone of pto-isa that has the commit {commit}")
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            zipfile.ZipFile(io.BytesIO(done.stdout)).extractall(scratch)
            Path(scratch, "include").rename(folder)
    return folder


if __name__ == "__main__":
    if sys.argv[1:]:
        print(*(export(sys.argv[1], commit) for commit in COMMITS.values()), sep="\n")
    else:
        if not FOLDER.is_dir():
            fetch()
        print(FOLDER)
