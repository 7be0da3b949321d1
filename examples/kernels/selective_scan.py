"""Mamba's selective scan: `h[t] = exp(dt[t] * A) * h[t - 1] + dt[t] * B[t] * x[t]`, and `y[t] = C[t] . h[t]`.

Each step is a map `h -> decay * h + drive`. Composing such maps is associative, so a chunk of steps is one `T.scan`.
"""

import torch
from checking import check, normal

import tilecore.language as T


def compose(first, then):
    return first[0] * then[0], first[1] * then[0] + then[1]


def selective_scan(batch, channels, length, state, chunk=128, threads=128):
    @T.prim_func
    def main(
        X: T.Tensor((batch, channels, length), "float16"),
        Dt: T.Tensor((batch, channels, length), "float32"),
        A: T.Tensor((channels, state), "float32"),
        B: T.Tensor((batch, state, length), "float16"),
        C: T.Tensor((batch, state, length), "float16"),
        Y: T.Tensor((batch, channels, length), "float16"),
    ):
        with T.Kernel(channels, batch, threads=threads) as (channel, sequence):
            decay, drive = T.alloc_fragment((state, chunk), "float32"), T.alloc_fragment((state, chunk), "float32")
            h, y = T.alloc_shared((2, state), "float32"), T.alloc_fragment(chunk, "float32")
            T.clear(h)
            for step in T.serial(T.ceildiv(length, chunk)):
                for n, t in T.Parallel(state, chunk):
                    dt = Dt[sequence, channel, step * chunk + t]
                    decay[n, t] = T.exp(dt * A[channel, n])
                    drive[n, t] = dt * B[sequence, n, step * chunk + t] * X[sequence, channel, step * chunk + t]
                T.scan((decay, drive), compose)
                for n, t in T.Parallel(state, chunk):
                    now = decay[n, t] * h[step % 2, n] + drive[n, t]
                    drive[n, t] = now * C[sequence, n, step * chunk + t]
                    if t == chunk - 1:
                        h[(step + 1) % 2, n] = now
                T.reduce_sum(drive, y, dim=0)
                T.copy(y, Y[sequence, channel, step * chunk])

    return main


def inputs(batch, channels, length, state, device):
    x, b, c = (normal("float16", batch, rows, length, device=device) for rows in (channels, state, state))
    return [x, torch.rand(x.shape, device=device) / 4, -torch.rand(channels, state, device=device), b, c]


def reference(x, dt, a, b, c):
    h, ys = 0, []
    for t in range(x.shape[-1]):
        h = (dt[..., t, None] * a).exp() * h + (dt * x)[..., t, None] * b[:, None, :, t]
        ys.append((h * c[:, None, :, t]).sum(-1))
    return [torch.stack(ys, -1)]


def main(target=None):
    check(selective_scan, inputs, reference, (1, 2, 150, 16), target, chunk=64)


if __name__ == "__main__":
    main()
