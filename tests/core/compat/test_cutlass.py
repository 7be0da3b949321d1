"""A header that includes CUTLASS gets nvcc, and CUTLASS's folder."""

import pytest

import tilecore
from tilecore.compat.cutlass import with_cutlass


@pytest.fixture
def flags(tmp_path):
    (tmp_path / "mine.h").write_text("#pragma once\n#include <cute/tensor.hpp>\n")
    return ["-O3", "-include", str(tmp_path / "mine.h")]


def test_the_installed_package_is_found(tilelang, flags, tmp_path, monkeypatch):
    (tmp_path / "cutlass_library").mkdir()
    (tmp_path / "cutlass_library" / "__init__.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    options = tilelang.jit(compile_flags=flags)(lambda: None).options
    assert options.compile_flags == (*flags, f"-I{tmp_path}/cutlass_library/source/include")
    assert options.pass_configs["tilecore.toolchain"] == "nvcc"


def test_without_it_the_error_says_what_to_install(flags, monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(tilecore.TileError, match="pip install nvidia-cutlass"):
        with_cutlass({"compile_flags": flags})
    assert with_cutlass({"compile_flags": [*flags, "-Imine"]})["compile_flags"] == (*flags, "-Imine")


def test_other_headers_change_nothing(flags, tmp_path):
    (tmp_path / "mine.h").write_text("#include <cuda_fp16.h>\n")
    assert with_cutlass({"compile_flags": flags}) == {"compile_flags": flags}
