import subprocess
import sys

CODE = """
import gc, pathlib, tilecore
from tilecore.testing import programs

for name in ("one.ll", "two.ll"):
    pathlib.Path(name).write_text("define void @twice() { ret void }")
for _ in range(3):
    try:
        tilecore.compile(programs.gather().func, target="cpu", link_libraries=["one.ll", "two.ll"])
    except tilecore.TileError as error:
        error.cycle = error
        print("refused")
    gc.collect()
"""


def test_a_failed_build_that_a_cycle_holds_is_collected_safely(tmp_path):
    done = subprocess.run([sys.executable, "-c", CODE], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout.split()) == (0, ["refused"] * 3), done.stderr
