"""Time the WebGPU backend on an NVIDIA GPU, beside the CUDA backend and cuBLAS.

    python benchmarks/webgpu.py [NAME ...]

Every contender is checked first, writes into an array that it is given, and runs back to back on one clock, the host's.
Each figure is the median of several rounds, for the contender's best configuration. A ratio is the peer's time over
WebGPU's: above 1 is faster.
"""

import statistics
import sys
import time
from functools import partial

import programs
import torch

import tilecore
import tilecore.language as T
from tilecore_webgpu import to_device
from tilecore_webgpu.runtime.device import WebGpuDevice

ROUNDS, LAUNCHES = 5, 40
ROW_CONFIGS = [(1, 128), (1, 256), (1, 512)]
MATMUL_CONFIGS = [((64, 128, 16), 2, 128), ((128, 64, 16), 2, 128), ((128, 128, 32), 2, 256)]


def normal(dtype, *shape):
    return torch.randn(shape, device="cuda").to(getattr(torch, dtype))


def rms_norm(rows=16384, columns=8192):
    x, w = normal("bfloat16", rows, columns), normal("bfloat16", columns)
    expected = torch.nn.functional.rms_norm(x.float(), (columns,), w.float(), 1e-6).bfloat16()
    return partial(programs.rms_norm, T, rows, columns, "bfloat16"), ROW_CONFIGS, [x, w], expected, None


def softmax(rows=32768, columns=4096):
    x = normal("bfloat16", rows, columns)
    expected = x.float().softmax(1).bfloat16()
    return partial(programs.softmax, T, rows, columns, "bfloat16"), ROW_CONFIGS, [x], expected, None


def matmul(size=4096):
    torch.backends.cuda.matmul.allow_tf32 = False
    a, b, c = (normal("float32", size, size) for _ in range(3))
    program = partial(programs.matmul, T, size, size, size, "float32", "float32", False)
    return program, MATMUL_CONFIGS, [a, b], a @ b, partial(torch.matmul, a, b, out=c)


WORKLOADS = {"matmul": matmul, "rms_norm": rms_norm, "softmax": softmax}


def check(got, expected):
    tolerance = 1e-3 if expected.dtype == torch.float32 else 1e-6
    torch.testing.assert_close(got.to(expected), expected, rtol=1e-2, atol=tolerance)


def webgpu_ms(kernel, arrays, expected):
    arrays[-1][...] = 0
    kernel(*arrays)
    check(torch.from_numpy(arrays[-1].numpy().astype("float32")), expected)
    measure = WebGpuDevice().timer(partial(kernel, *arrays), "event")
    return statistics.median(measure(LAUNCHES)[0] for _ in range(ROUNDS))


def cuda_ms(launch):
    def once():
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(LAUNCHES):
            launch()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) * 1e3 / LAUNCHES

    return statistics.median(once() for _ in range(ROUNDS))


def cuda_backend_ms(program, inputs, expected):
    kernel, output = tilecore.compile(program, target="cuda"), torch.zeros_like(expected)
    kernel(*inputs, output)
    check(output, expected)
    return cuda_ms(partial(kernel, *inputs, output))


def main(names):
    print(WebGpuDevice().describe())
    for name in names or WORKLOADS:
        program, configs, inputs, expected, vendor = WORKLOADS[name]()
        arrays = [to_device(tensor.cpu()) for tensor in (*inputs, expected)]
        times = {c: webgpu_ms(tilecore.compile(program(*c), target="webgpu"), arrays, expected) for c in configs}
        peer = cuda_ms(vendor) if vendor else min(cuda_backend_ms(program(*c), inputs, expected) for c in configs)
        best = min(times, key=times.get)
        print(
            f"{name}: {times[best]:.3f} ms with {best}; {'cuBLAS' if vendor else 'the CUDA backend'} {peer:.3f} ms; "
            f"{peer / times[best]:.2f}x   (all: {', '.join(f'{ms:.3f}' for ms in times.values())})",
            flush=True,
        )


if __name__ == "__main__":
    main(sys.argv[1:])
