"""Random programs against finite differences. `random_kernels.py` runs more of them."""

import pytest
from random_kernels import check


@pytest.mark.parametrize("seed", [0, 1, 3, 8, 17, 18])
def test_the_derivative_is_the_finite_difference(seed, tmp_path):
    check(seed, "interp", tmp_path)
