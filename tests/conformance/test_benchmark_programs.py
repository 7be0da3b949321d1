"""The benchmarks' programs at small sizes, against NumPy in float64."""

import numpy as np
import pytest
from machines import ints, normal, programs, same, softmax

import tilecore.language as T


def test_add(machine):
    a, b = ints(5003, "float16"), ints(5003, "float16", seed=1)
    same(machine.run(programs.add(T, 5003, "float16", 1024, 128), a, b, out_idx=[2]), a + b)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("M", "N", "K"), [(128, 128, 256), (200, 136, 88)])
def test_matmul(machine, M, N, K, transposed):
    a, b = ints((M, K), "float16"), ints((N, K) if transposed else (K, N), "float16", seed=1)
    program = programs.matmul(T, M, N, K, "float16", "float32", transposed, (64, 64, 64), 3, 128)
    same(machine.run(program, a, b, out_idx=[2]), a.astype("float64") @ (b.T if transposed else b))


def test_rms_norm(machine):
    x, w = normal((7, 512), "float32"), normal(512, "float32", seed=1)
    want = x / np.sqrt((x.astype("float64") ** 2).mean(1, keepdims=True) + 1e-6) * w
    got = machine.run(programs.rms_norm(T, 7, 512, "float32", 2, 128), x, w, out_idx=[2])
    np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-6)


def test_softmax(machine):
    x = 5 * normal((7, 512), "float32")
    got = machine.run(programs.softmax(T, 7, 512, "float32", 2, 128), x, out_idx=[1])
    np.testing.assert_allclose(got, softmax(x.astype("float64")), rtol=1e-4, atol=1e-9)


@pytest.mark.parametrize("causal", [False, True])
def test_attention(machine, causal):
    q, k, v = (normal((1, 2, 192, 64), "float16", seed) for seed in range(3))
    logits = q.astype("float64") @ k.swapaxes(2, 3) / 8
    if causal:
        logits = np.where(np.tri(192, dtype=bool), logits, -np.inf)
    program = programs.attention(T, 1, 2, 192, 64, "float16", causal, (64, 64), 2, 128)
    np.testing.assert_allclose(machine.run(program, q, k, v, out_idx=[3]), softmax(logits) @ v, rtol=2e-3, atol=2e-3)
