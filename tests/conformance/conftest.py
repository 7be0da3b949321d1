import pytest
from machines import Machine


@pytest.fixture
def machine(target):
    return Machine(target)
