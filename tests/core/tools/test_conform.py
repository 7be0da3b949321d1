"""`tilecore conform`: each kind of outcome, and the report."""

import pathlib

import pytest

from tilecore.cli import main

#: A target that computes as the interpreter does, but for the programs that have certain parameters.
FLAKY = """
    import os, time
    from tilecore.errors import UnsupportedError
    from tilecore.targets import Backend

    INTERPRETER, FAULTED = Backend(tilecore.Target("interp")), []

    def names(kernel):
        return {param.name for param in kernel.params}

    def generate(kernel, ctx):
        if "Counts" in names(kernel):
            raise UnsupportedError("no atomics")
        return attrs.evolve(INTERPRETER.generator()(kernel, ctx), text="the text of " + " ".join(sorted(names(kernel))))

    def load(artifact):
        if "At" in names(artifact.signature):
            os.kill(os.getpid(), 9)
        if "divisor" in names(artifact.signature):
            time.sleep(1000)
        if "Steps" in names(artifact.signature) or FAULTED:
            FAULTED.append(True)
            raise RuntimeError(f"the device has faulted; see {os.path.expanduser('~')}/log")
        return INTERPRETER.runtime()(artifact)

    @tilecore.hookimpl
    def tilecore_targets():
        return [tilecore.TargetKind("flaky", ())]

    @tilecore.hookimpl
    def tilecore_generator(target):
        return generate if target.kind == "flaky" else None

    @tilecore.hookimpl
    def tilecore_toolchains(target):
        return [toy.Echo()] if target.kind == "flaky" else []

    @tilecore.hookimpl
    def tilecore_runtime(target):
        return load if target.kind == "flaky" else None
"""


@pytest.fixture
def flaky(site, tmp_path, monkeypatch):
    """Runs some cases, and gives the exit status and the report."""
    site.install("flaky", FLAKY)
    monkeypatch.setenv("HOME", str(tmp_path))

    def run(*cases):
        status = main(["conform", "flaky", f"--output={tmp_path}/report", *(f"--case={case}" for case in cases)])
        return status, (tmp_path / "report").read_text()

    return run


def test_a_crash_or_a_fault_fails_only_its_own_case(flaky, capsys):
    status, report = flaky("gather", "variables_and_control_flow", "scan", "histogram")
    assert status == 1 and report.endswith("2 failed, 1 passed, 1 refused\n")
    assert "gather: FAILED\n    its process ended: Killed\n       1 | the text of At X Y\n" in report
    assert "the device has faulted; see ~/log" in report and "scan: passed\nhistogram: refused\n" in report
    assert "scan: passed" in (printed := capsys.readouterr().out) and "the text of" not in printed


def test_a_hang_is_ended(flaky, monkeypatch):
    monkeypatch.setenv("TILECORE_TOOL_TIMEOUT", "0.5")
    status, report = flaky("integer_arithmetic")
    assert status == 1 and "integer_arithmetic: FAILED\n    it did not finish in 0.5 s" in report


def test_nothing_passes_without_the_toolchain(flaky, monkeypatch):
    monkeypatch.setenv("TOY_VERSION", "broken")
    status, report = flaky()
    assert status == 1 and "the toy toolchain does not answer" in report and "No case could be tried" in report


def test_an_earlier_report_is_kept(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pathlib.Path("tilecore-cpu-report.txt").write_text("earlier")
    assert main(["conform", "cpu", "--case", "gather", "--case", "timing"]) == 0
    assert pathlib.Path("tilecore-cpu-report.txt").read_text() == "earlier"
    assert pathlib.Path("tilecore-cpu-report-2.txt").read_text().endswith("\n2 passed\n")


@pytest.mark.parametrize(
    ("argument", "complaint"),
    [("--case=sofmax", "no case 'sofmax'"), ("--output=no/such/folder", "cannot write the report to no/such/folder")],
)
def test_bad_arguments(argument, complaint, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["conform", "cpu", argument]) == 1
    assert complaint in capsys.readouterr().err and not list(tmp_path.iterdir())


@pytest.mark.gpu
def test_on_a_gpu(tmp_path):
    assert main(["conform", "cuda", f"--output={tmp_path}/report"]) == 0, (tmp_path / "report").read_text()
    assert "multiprocessors" in (tmp_path / "report").read_text()
