"""Installing as a user does, into a new environment that borrows only third-party packages from this one."""

import importlib.metadata
import os
import pathlib
import shutil
import subprocess
import sys
import sysconfig
import zipfile

import pytest

import tilecore

ROOT = pathlib.Path(__file__).parents[2]
OFFLINE = ["--quiet", "--no-index", "--no-build-isolation", "--no-deps", "--no-cache-dir"]
LEFTOVERS = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "tests")
TARGETS = "from tilecore.plugins import registry as r; assert not r().disabled; print(*sorted(r().targets))"


def call(*command, succeeds=True, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert (done.returncode == 0) == succeeds, done.stdout + done.stderr
    return done.stdout + done.stderr


class Environment:
    def __init__(self, path):
        self.path = path
        call(sys.executable, "-m", "venv", "--without-pip", path)
        site = pathlib.Path(sysconfig.get_path("purelib", vars={"base": path}))
        for name in ("pip", "setuptools", "attrs", "pluggy", "numpy", "ml_dtypes", "llvmlite", "rich"):
            distribution = importlib.metadata.distribution(name)
            for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
                (site / top).symlink_to(distribution.locate_file(top))

    def run(self, program, *arguments, succeeds=True, **env):
        env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | env
        return call(self.path / "bin" / program, *arguments, succeeds=succeeds, cwd=self.path, env=env)

    def install(self, *sources):
        self.run("python", "-m", "pip", "install", "--no-compile", *OFFLINE, *sources)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy, because building leaves files behind."""
    return shutil.copytree(ROOT, tmp_path_factory.mktemp("source") / "tilecore", ignore=LEFTOVERS)


@pytest.fixture(scope="module")
def wheels(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheels")
    projects = source, source / "plugins/cuda", source / "plugins/ascend", source / "plugins/webgpu"
    call(sys.executable, "-m", "pip", "wheel", *OFFLINE, "--wheel-dir", folder, *projects)
    return {wheel.name.partition("-")[0]: wheel for wheel in folder.iterdir()}


@pytest.fixture(scope="module")
def bare(wheels, tmp_path_factory):
    environment = Environment(tmp_path_factory.mktemp("bare"))
    environment.install(wheels["tilecore"])
    return environment


def test_every_file_is_in_exactly_one_wheel(source, wheels):
    shipped = [name for wheel in wheels.values() for name in zipfile.ZipFile(wheel).namelist()]
    packages = [source / "tilecore", *(init.parent for init in source.glob("plugins/*/*/__init__.py"))]
    files = [str(file.relative_to(top.parent)) for top in packages for file in top.rglob("*") if file.is_file()]
    assert sorted(name for name in shipped if ".dist-info/" not in name) == sorted(files)
    assert all(f"{top.name}/py.typed" in shipped for top in packages)


def test_the_wheels_have_one_version_and_the_backends_require_it(wheels):
    release = tilecore.__version__.rpartition(".")[0]
    for name, wheel in wheels.items():
        metadata = zipfile.ZipFile(wheel).read(f"{name}-{tilecore.__version__}.dist-info/METADATA").decode()
        assert (f"Requires-Dist: tilecore>={release}\n" in metadata) == (name != "tilecore")


def test_the_quickstart_runs_from_a_wheel_with_no_compiler(bare):
    assert "on cpu: matches NumPy" in bare.run("python", ROOT / "examples/quickstart.py", PATH="")
    assert "pip install ./plugins/cuda" in bare.run("tilecore", "doctor")
    assert "pip install ./plugins/ascend" in bare.run("tilecore", "passes", "ascend:a2", succeeds=False)


def test_installing_from_git_and_adding_and_removing_cuda(source, tmp_path):
    repository = shutil.copytree(source, tmp_path / "repository", ignore=LEFTOVERS)
    git = ["git", "-C", repository, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--no-verify", "-m", "Everything"]):
        call(*git, *command)
    environment = Environment(tmp_path / "environment")
    environment.install(f"git+file://{repository}")
    before = environment.run("python", "-c", TARGETS).split()
    environment.install(f"git+file://{repository}#subdirectory=plugins/cuda")
    assert set(environment.run("python", "-c", TARGETS).split()) == {*before, "cuda", "cuda-sim"} != set(before)
    environment.run("python", "-m", "pip", "uninstall", "--yes", "tilecore-cuda")
    assert environment.run("python", "-c", TARGETS).split() == before
    assert "on cpu: matches NumPy" in environment.run("python", ROOT / "examples/quickstart.py")


@pytest.fixture(scope="module")
def with_examples(bare, source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugins")
    bare.install("--target", folder, *source.glob("examples/plugins/*/"))
    return lambda *arguments, **options: bare.run("python", *arguments, PYTHONPATH=str(folder), **options)


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_the_example_backend_conforms(with_examples, tmp_path):
    refused = with_examples("-c", "import tilecore; print(*tilecore.testing.check_backend('c99'))")
    assert refused.split() == ["threads_and_shuffles", "every_thread_runs_a_scalar_statement"]
    code = """if True:
        import hashlib, tilecore, tilecore.testing.programs as programs
        kernel = tilecore.compile(programs.softmax().func, target="c99")
        print(kernel.report.cache_hit, hashlib.sha256(kernel.binary).hexdigest())
    """
    first, again, other = (with_examples("-c", code, CPATH=path).split() for path in ("", "", str(tmp_path)))
    assert (first[0], again[0], other[0]) == ("False", "True", "False") and first[1] == other[1]


def test_the_example_pass_runs_only_when_it_is_named(with_examples, tmp_path):
    (tmp_path / "divide.py").write_text("""
import numpy as np, tilecore, tilecore.language as T

@T.prim_func
def divide(X: T.Tensor((1,), "float32"), Y: T.Tensor((1,), "float32")):
    with T.Kernel(1, threads=1):
        Y[0] = X[0] / 0.0

checked = tilecore.Pipeline.default("cpu").adding("nan-check")
for x, pipeline, infinities in ((0, None, False), (0, checked, False), (1, checked, False), (1, checked, True)):
    kernel = tilecore.compile(divide, 1, "cpu", {"nan_check.infinities": infinities}, pipeline=pipeline)
    try:
        print(kernel(np.full(1, x, "float32")))
    except tilecore.TileError as error:
        print(error.message.partition("failed: ")[2].partition(" is stored to Y")[0], "on line", error.loc.line)
""")
    output = with_examples(tmp_path / "divide.py").splitlines()
    assert output == ["[nan]", "a NaN on line 7", "[inf]", "a NaN or an infinity on line 7"]
