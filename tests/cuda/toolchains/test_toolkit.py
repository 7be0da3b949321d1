"""Which NVRTC is chosen, of those installed, for each driver."""

import pytest

from tilecore.errors import TileError
from tilecore_cuda.runtime import driver
from tilecore_cuda.toolchains import Nvrtc, toolkit

FOLDERS = {12: "nvidia/cuda_nvrtc/lib", 13: "nvidia/cu13/lib"}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Sets up wheels of some releases, and a driver for one release or none."""

    def set_up(installed, supported):
        def version():
            if not supported:
                raise TileError("no driver")
            return supported * 1000 + 40

        for major in installed:
            (folder := tmp_path / FOLDERS[major]).mkdir(parents=True)
            (folder / f"libnvrtc.so.{major}").write_text(f"release {major}")
            (folder / f"libnvrtc-builtins.so.{major}.8").touch()
        monkeypatch.setattr(driver, "version", version)

    folders = toolkit._folders
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(toolkit, "_folders", lambda: (each for each in folders() if each.startswith(str(tmp_path))))
    monkeypatch.delenv("TILECORE_CUDA_VERSION", raising=False)
    toolkit.nvrtc.cache_clear()
    yield set_up
    toolkit.nvrtc.cache_clear()


@pytest.mark.parametrize(
    ("installed", "supported", "chosen"),
    [((12, 13), 12, 12), ((12, 13), 13, 13), ((12, 13), 14, 13), ((12, 13), None, 13), ((12,), 13, 12)],
)
def test_the_newest_that_the_driver_runs_is_chosen(machine, installed, supported, chosen):
    machine(installed, supported)
    toolkit.check_driver()
    assert Nvrtc().identity()["nvrtc"].startswith(f"{chosen}.8, build ")


def test_one_too_new_for_the_driver_is_refused_unless_it_is_asked_for(machine, monkeypatch):
    machine([13], 12)
    with pytest.raises(TileError, match=r"CUDA 12 at most.*nvidia-cuda-nvrtc-cu12.*TILECORE_CUDA_VERSION=13"):
        Nvrtc().build(None, None)
    monkeypatch.setenv("TILECORE_CUDA_VERSION", "13")
    toolkit.check_driver()


def test_the_variable_chooses(machine, monkeypatch):
    machine([12, 13], 13)
    monkeypatch.setenv("TILECORE_CUDA_VERSION", "11")
    with pytest.raises(TileError, match="must be 12 or 13"):
        toolkit.nvrtc()
    monkeypatch.setenv("TILECORE_CUDA_VERSION", "12")
    assert toolkit.nvrtc().major == 12


def test_what_is_missing_is_named_for_the_driver(machine):
    machine([], 12)
    with pytest.raises(TileError, match=r"NVRTC 12 was not found.*nvidia-cuda-nvrtc-cu12"):
        toolkit.nvrtc()
    machine([13], 13)
    with pytest.raises(TileError, match="needs nvJitLink 13"):
        toolkit.nvjitlink(13)


def test_another_build_of_one_release_has_another_identity(machine):
    machine([13], 13)
    before = Nvrtc().identity()
    with open(toolkit.nvrtc().path, "w") as file:
        file.write("release 31")
    assert Nvrtc().identity() != before


def test_headers_that_the_wheels_lack_come_from_elsewhere(machine, monkeypatch, tmp_path):
    machine([13], 13)
    (near := tmp_path / "nvidia/cu13/include").mkdir()
    (near / "cuda_fp16.h").touch()
    monkeypatch.setattr("cuda.pathfinder.find_nvidia_header_directory", {"cudart": "/a", "cccl": "/b"}.get)
    assert toolkit.headers() == [str(near), "/b"]
