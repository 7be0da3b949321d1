import pytest

from tilecore_cpu.machine import ARCHITECTURES, host

NAMED = [name for name, (family, _) in ARCHITECTURES.items() if family == host().family]


@pytest.fixture(params=[*NAMED, "native"] if "lse" in host().features else NAMED)
def arch(request):
    """Each named target that this processor can run, and its own if that has other atomics than any of them."""
    if request.param in NAMED and not set(ARCHITECTURES[request.param][1]) <= set(host().features):
        pytest.skip(f"this processor cannot run {request.param}")
    return f"cpu:{request.param}"
