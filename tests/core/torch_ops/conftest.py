import pytest


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    monkeypatch.setenv("TILECORE_TARGET", request.param)
    pytest.importorskip("torch").compiler.reset()
    return request.param


@pytest.fixture
def compiled(device):
    """Inductor takes many seconds to build C++ for the CPU. `aot_eager` relies on the same declarations."""
    torch, backend = pytest.importorskip("torch"), "inductor" if device == "cuda" else "aot_eager"
    return lambda function, **options: torch.compile(function, **{"fullgraph": True, "backend": backend} | options)
