import pytest

from tilecore_cpu.machine import ARCHITECTURES, host


@pytest.fixture(params=[name for name, (family, _) in ARCHITECTURES.items() if family == host().family])
def arch(request):
    """Each named target that this processor can run."""
    if not set(ARCHITECTURES[request.param][1]) <= set(host().features):
        pytest.skip(f"this processor cannot run {request.param}")
    return f"cpu:{request.param}"
