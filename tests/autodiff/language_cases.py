"""Kernels that use the rest of the language: recurrences, threads, gathers, atomics, jumps and several launches."""

import torch
import torch.nn.functional as F
from autodiff_kit import Case, case

import tilecore.language as T


def tensor(*shape, dtype="float64"):
    return T.Tensor(shape, dtype)


@case
def every_scalar_function():
    names = "exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh asin acos atan erf sqrt rsqrt sigmoid abs"
    unary = [(getattr(T, name), getattr(torch, name)) for name in names.split()]
    binary = [(T.pow, torch.pow), (T.atan2, torch.atan2), (T.fmod, torch.fmod), (T.copysign, torch.copysign)]
    binary += [(T.max, torch.maximum), (T.min, torch.minimum), (T.ieee_fdiv, torch.div)]
    binary += [(lambda a, b: T.fma(a, b, a) - T.floor(3 * b), lambda a, b: a * b + a - (3 * b).floor())]

    @T.prim_func
    def main(A: tensor(16), B: tensor(16), Y: tensor(len(unary) + len(binary), 16)):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(16):
                for row, value in enumerate([f(A[i]) for f, _ in unary] + [f(A[i], B[i]) for f, _ in binary]):
                    Y[row, i] = value

    def formula(a, b):
        return torch.stack([f(a) for _, f in unary] + [f(a, b) for _, f in binary])

    return Case(main, formula, 1, {"A": torch.rand(16) * 0.8 + 0.1})


@case
def linear_with_bias_and_gelu():
    rows = T.dynamic("rows")

    @T.prim_func
    def main(
        X: T.Tensor((rows, 64), "float16"),
        W: T.Tensor((128, 64), "float16"),
        B: T.Tensor(128, "float16"),
        Y: T.Tensor((rows, 128), "float16"),
    ):
        with T.Kernel(2 * T.ceildiv(rows, 64)) as block:
            row, col = block // 2, block % 2
            total = T.zeros((64, 64))
            for k in T.Pipelined(2, num_stages=2):
                total += (
                    X[row * 64 : row * 64 + 64, k * 32 : k * 32 + 32]
                    @ W[col * 64 : col * 64 + 64, k * 32 : k * 32 + 32].T
                )
            z = total + B[col * 64 : col * 64 + 64]
            Y[row * 64 : row * 64 + 64, col * 64 : col * 64 + 64] = 0.5 * z * (1 + T.erf(z * 0.5**0.5))

    return Case(main, lambda x, w, b: F.gelu(F.linear(x, w, b)), 1, {"X": (100, 64)})


@case
def rows_past_the_end_are_nan():
    rows = T.dynamic("rows")

    @T.prim_func
    def main(X: tensor(rows, 32), W: tensor(32), Y: tensor(rows, 32)):
        with T.Kernel(T.ceildiv(rows, 4), threads=32) as block:
            x = +X[block * 4 : block * 4 + 4, :]
            Y[block * 4 : block * 4 + 4, :] = x / T.sqrt((x * x).sum(1, keepdim=True)) * W

    return Case(main, lambda x, w: F.normalize(x) * w, 1, {"X": (9, 32)})


@case
def two_pass_norm():
    @T.prim_func
    def main(X: tensor(6, 100), W: tensor(100), Y: tensor(6, 100)):
        with T.Kernel(3, threads=32) as block:
            x, squares = T.alloc_shared((2, 32), "float64"), T.alloc_fragment((2, 32), "float64")
            gain = T.alloc_fragment(2, "float64")
            T.clear(squares)
            for k in range(4):
                T.copy(X[block * 2, k * 32], x)
                for i, j in T.Parallel(2, 32):
                    squares[i, j] += x[i, j] * x[i, j]
            T.reduce_sum(squares, gain, dim=1)
            for k in range(4):
                T.copy(X[block * 2, (3 - k) * 32], x)
                for i, j in T.Parallel(2, 32):
                    x[i, j] *= T.rsqrt(gain[i] / 100) * W[(3 - k) * 32 + j]
                T.copy(x, Y[block * 2, (3 - k) * 32])

    return Case(main, lambda x, w: F.rms_norm(x, (100,), w, 0))


def pooling(second):
    """A softmax over 64 scores weighs their values. A first loop finds its sums online, over some of them or all."""

    @T.prim_func
    def main(X: tensor(4, 64), V: tensor(4, 64), Y: tensor(4)):
        with T.Kernel(1, threads=32):
            peak, mass, mixed = (T.full(4, start, "float64") for start in (-T.infinity("float64"), 0, 0))
            for first, last in [(0, 3), (3, 7), (7, 8)] if second == "goes on" else [(0, 8)]:
                for k in range(first, last):
                    x, old = +X[:, k * 8 : k * 8 + 8], +peak
                    peak[:] = T.max(old, x.max(1))
                    weights = T.exp(x - peak[:, None])
                    mass[:] = mass * T.exp(old - peak) + weights.sum(1)
                    mixed[:] = mixed * T.exp(old - peak) + (weights * V[:, k * 8 : k * 8 + 8]).sum(1)
            if second == "starts again":
                T.clear(mixed)
                for k in range(8):
                    mixed += (T.exp(X[:, k * 8 : k * 8 + 8] - peak[:, None]) * V[:, k * 8 : k * 8 + 8]).sum(1)
            Y[:] = T.sin(mixed / mass)

    return Case(main, lambda x, v: (x.softmax(1) * v).sum(1).sin())


@case
def online_softmax_in_three_loops():
    return pooling("goes on")


@case
def softmax_in_two_passes():
    return pooling("starts again")


@case
def gated_linear_attention():
    @T.prim_func
    def main(Q: tensor(48, 16), K: tensor(48, 16), V: tensor(48, 16), Gate: tensor(3), Out: tensor(48, 16)):
        with T.Kernel(1, threads=32):
            state = T.zeros((16, 16), "float64")
            for c in T.Pipelined(3, num_stages=2):
                q, k, v = (+each[c * 16 : c * 16 + 16, :] for each in (Q, K, V))
                scores = T.if_then_else(T.arange(16)[:, None] >= T.arange(16), q @ k.T, 0)
                Out[c * 16 : c * 16 + 16, :] = scores @ v + q @ state
                state[:] = state * T.sigmoid(Gate[c]) + k.T @ v

    def formula(q, k, v, gate):
        state, outs = torch.zeros(16, 16).double(), []
        for a, b, c, g in zip(q.split(16), k.split(16), v.split(16), gate, strict=True):
            outs.append((a @ b.T).tril() @ c + a @ state)
            state = state * g.sigmoid() + b.T @ c
        return torch.cat(outs)

    return Case(main, formula)


@case
def recurrence_in_a_variable():
    steps = T.dynamic("steps")

    @T.prim_func
    def main(X: tensor(steps, 40), W: tensor(40), rate: T.float64, H: tensor(steps, 40)):
        with T.Kernel(2, threads=32) as block:
            for i in T.Parallel(32):
                h = T.alloc_var("float64")
                for t in range(steps):
                    h = T.tanh(h * W[block * 32 + i] + rate * X[t, block * 32 + i])
                    H[t, block * 32 + i] = h

    def formula(x, w, rate):
        states = [0]
        for row in x:
            states.append((states[-1] * w + rate * row).tanh())
        return torch.stack(states[1:])

    return Case(main, formula, 1, {"X": (5, 40), "rate": torch.tensor(0.7)})


@case
def welford_by_thread():
    @T.prim_func
    def main(X: tensor(50, 6), Mean: tensor(50), Variance: tensor(50)):
        with T.Kernel(2, threads=32) as block:
            row = block * 32 + T.get_thread_binding()
            if row >= 50:
                return
            mean, squares = T.alloc_var("float64"), T.alloc_var("float64")
            for k in range(6):
                gap = X[row, k] - mean
                mean += gap / (k + 1)
                squares += gap * (X[row, k] - mean)
            Mean[row], Variance[row] = mean, squares / 6

    return Case(main, lambda x: (x.mean(1), x.var(1, correction=0)), 2)


@case
def gemv_by_warps():
    @T.prim_func
    def main(A: tensor(3, 256, dtype="float32"), X: tensor(256, dtype="float32"), Y: tensor(3, dtype="float32")):
        with T.Kernel(3, threads=64) as row:
            thread = T.get_thread_binding()
            a, total = T.alloc_local(4, "float32"), T.alloc_local(1, "float32")
            sums = T.alloc_shared(2, "float32")
            for k in T.vectorized(4):
                a[k] = A[row, thread * 4 + k]
            T.clear(total)
            for k in T.serial(4):
                total[0] += a[k] * X[thread * 4 + k]
            sums[thread // 32] = T.warp_reduce_sum(total[0])
            T.sync_threads()
            Y[row] = T.tanh((sums[0] + sums[1]) / 16)

    return Case(main, lambda a, x: (a @ x / 16).tanh())


@case
def tree_in_shared_memory():
    @T.prim_func
    def main(X: tensor(2, 32), Y: tensor(2)):
        with T.Kernel(2, threads=32) as row:
            thread, tile = T.get_thread_binding(), T.alloc_shared(32, "float64")
            tile[thread] = X[row, thread]
            span = T.alloc_var("int32", init=16)
            while span > 0:
                T.sync_threads()
                if thread < span:
                    tile[thread] *= tile[thread + span]
                span //= 2
            if thread == 0:
                Y[row] = tile[0]

    return Case(main, lambda x: x.prod(1))


@case
def loops_of_loaded_length():
    @T.prim_func
    def main(X: tensor(12), Starts: tensor(5, dtype="int32"), Y: tensor(4)):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(4):
                h = T.alloc_var("float64", init=1)
                for k in range(Starts[i], Starts[i + 1]):
                    if k == 4:
                        continue
                    h = T.sin(h + X[k])
                    if k == 9:
                        break
                Y[i] = h

    def formula(x, starts):
        def run(places):
            return (run(places[:-1]) + x[places[-1]]).sin() if places else x.new_ones(())

        return torch.stack([run(places) for places in ([0, 1], [], [2, 3, 5, 6], [7, 8, 9])])

    return Case(main, formula, 1, {"Starts": torch.tensor([0, 2, 2, 7, 12])})


@case
def embedding_and_scatter():
    @T.prim_func
    def main(Table: tensor(5, 32), Tokens: tensor(12, dtype="int32"), Weights: tensor(12), Y: tensor(3, 32)):
        with T.Kernel(3, threads=32) as block:
            tokens = +Tokens[block * 4 : block * 4 + 4]
            T.atomic_add(Y[tokens % 3, :], Table[tokens, :] * Weights[block * 4 : block * 4 + 4][:, None])

    def formula(table, tokens, weights):
        return table.new_zeros(3, 32).index_add(0, tokens % 3, table[tokens] * weights[:, None])

    return Case(main, formula, 1, {"Tokens": torch.randint(5, (12,))})


@case
def scans_and_sorts():
    @T.prim_func
    def main(X: tensor(4, 16), Y: tensor(6, 4, 16)):
        with T.Kernel(1, threads=32):
            x, y = T.alloc_shared((4, 16), "float64"), T.alloc_fragment((4, 16), "float64")
            T.copy(X, x)
            for k, scan in enumerate([T.cumsum, T.cumprod, T.cummax]):
                scan(x, y, dim=1)
                T.copy(y, Y[k, :, :])
            T.cumsum(x, y, dim=0, reverse=True)
            T.copy(y, Y[3, :, :])
            Y[4, :, :] = x.prod(0) + x.min(1, keepdim=True) + T.abs(x).max()
            T.sort(x)
            T.copy(x, Y[5, :, :])

    def formula(x):
        scans = [x.cumsum(1), x.cumprod(1), x.cummax(1).values, x.flip(0).cumsum(0).flip(0)]
        return torch.stack([*scans, x.prod(0) + x.amin(1, keepdim=True) + x.abs().max(), x.sort().values])

    x = torch.randn(4, 16)
    x[1, 3] = 0
    return Case(main, formula, 1, {"X": x})


@case
def three_launches():
    @T.prim_func
    def main(X: tensor(8, 32), Y: tensor(8, 32)):
        Totals = T.alloc_global(32, "float64")
        with T.Kernel(1, threads=32):
            T.clear(Totals)
        with T.Kernel(8, threads=32) as row:
            for j in T.Parallel(32):
                Y[row, j] = T.exp(X[row, j])
                T.atomic_add(Totals[j], Y[row, j])
        with T.Kernel(8, threads=32) as row:
            for j in T.Parallel(32):
                Y[row, j] /= Totals[j]

    return Case(main, lambda x: x.softmax(0))


@case
def state_in_a_tensor():
    @T.prim_func
    def main(X: tensor(4, 64), State: tensor(64)):
        with T.Kernel(2, threads=32) as block:
            for t in range(4):
                for i in T.Parallel(32):
                    State[block * 32 + i] = T.sin(State[block * 32 + i]) * X[t, block * 32 + i]

    def formula(x, state):
        for row in x:
            state = state.sin() * row
        return state

    return Case(main, formula, 0)


@case
def rotary_pairs():
    @T.prim_func
    def main(X: tensor(6, 32), Angles: tensor(6, 16), Y: tensor(6, 32)):
        with T.Kernel(3, threads=32) as block:
            x = T.alloc_shared((2, 32), "float64")
            T.copy(X[block * 2, 0], x)
            pairs = T.view(x, (2, 16, 2))
            for i, j in T.Parallel(2, 16):
                c, s = T.cos(Angles[block * 2 + i, j]), T.sin(Angles[block * 2 + i, j])
                Y[block * 2 + i, 2 * j] = pairs[i, j, 0] * c - pairs[i, j, 1] * s
                Y[block * 2 + i, 2 * j + 1] = pairs[i, j, 0] * s + pairs[i, j, 1] * c

    def formula(x, angles):
        return torch.view_as_real(torch.view_as_complex(x.view(6, 16, 2)) * (1j * angles).exp()).flatten(1)

    return Case(main, formula)


@case
def convolution():
    @T.prim_func
    def main(
        Image: tensor(1, 6, 6, 16, dtype="float16"),
        W: tensor(144, 32, dtype="float16"),
        Y: tensor(36, 32, dtype="float32"),
    ):
        with T.Kernel(1, threads=128) as row:
            patches, w = T.alloc_shared((64, 16), "float16"), T.alloc_shared((16, 32), "float16")
            total = T.zeros((64, 32))
            for k in T.Pipelined(9, num_stages=2):
                T.im2col(Image, patches, row, k, 3, 1, 1, 1)
                T.copy(W[k * 16, 0], w)
                T.gemm(patches, w, total)
            T.copy(total, Y[row * 64, 0])

    def formula(image, w):
        return F.conv2d(image.permute(0, 3, 1, 2), w.view(3, 3, 16, 32).permute(3, 2, 0, 1), padding=1).flatten(2)[0].T

    return Case(main, formula)


@case
def pooling_and_extremes():
    @T.prim_func
    def main(
        X: tensor(4, 33, dtype="float32"),
        Peak: tensor(1, dtype="float32"),
        Y: tensor(4, 16, dtype="float32"),
        Sums: tensor(4, dtype="float32"),
    ):
        with T.Kernel(4, threads=32) as row:
            total = T.alloc_reducer(1, "float32")
            T.reducer_init(total)
            for j in T.Parallel(16):
                best = T.alloc_var("float32", init=-T.infinity("float32"))
                for k in range(3):
                    if X[row, 2 * j + k] > best:
                        best = X[row, 2 * j + k]
                Y[row, j] = T.max(best, 0.5)
                total[0] += best * best
                T.atomic_max(Peak[0], best * 3)
            T.finalize_reducer(total)
            Sums[row] = total[0]

    def formula(x, peak):
        pooled = F.max_pool1d(x, 3, 2)
        return pooled.clamp(min=0.5), (pooled**2).sum(1), torch.maximum(peak, pooled.max() * 3)

    return Case(main, formula, 2)


@case
def persistent_matmul():
    @T.prim_func
    def main(
        A: tensor(128, 64, dtype="float16"), B: tensor(64, 192, dtype="float16"), C: tensor(128, 192, dtype="float16")
    ):
        with T.Kernel(4) as block:
            a, b = T.alloc_shared((64, 32), "float16"), T.alloc_shared((32, 64), "float16")
            total = T.alloc_fragment((64, 64), "float32")
            for row, col in T.Persistent([2, 3], 4, block):
                T.clear(total)
                for k in T.Pipelined(2, num_stages=2):
                    T.copy(A[row * 64, k * 32], a)
                    T.copy(B[k * 32, col * 64], b)
                    T.gemm(a, b, total)
                C[row * 64 : row * 64 + 64, col * 64 : col * 64 + 64] = T.max(total, 0)

    return Case(main, lambda a, b: (a @ b).relu())


@case
def slices_of_run_time_length():
    n, pitch = T.dynamic("n, pitch")

    @T.prim_func
    def main(X: T.StridedTensor((3, n), (pitch, 1), "float64"), Lengths: tensor(3, dtype="int32"), Y: tensor(3, n)):
        with T.Kernel(3, threads=32) as row:
            x, total = T.alloc_shared(32, "float64"), T.alloc_shared(1, "float64")
            T.copy(X[row, 0 : Lengths[row]], x)
            T.reduce_max(x[0 : Lengths[row]], total, dim=0)
            for j in T.Parallel(n):
                Y[row, j] = X[row, j] * total[0]

    def formula(x, lengths):
        return torch.stack([row * row[:length].max() for row, length in zip(x, lengths, strict=True)])

    return Case(main, formula, 1, {"X": (3, 300), "Lengths": torch.tensor([5, 32, 1])})


@case
def views_and_launches_under_conditions():
    n = T.dynamic("n", "int64")

    @T.prim_func
    def main(X: tensor(n, 8), Gain: tensor(), flip: T.int32, Y: tensor(n, 8)):
        if flip == 1:
            with T.Kernel(T.ceildiv(n * 8, 32), threads=(8, 4)) as block:
                at = block * 32 + T.get_thread_binding(1) * 8 + T.get_thread_binding(0)
                T.reshape(Y, (n * 8,))[at] = T.reshape(X, (n * 8,))[n * 8 - 1 - at] * T.exp(Gain[()])
        else:
            with T.Kernel(n, threads=32) as row:
                T.copy(X[row, :], Y[row, :])

    return Case(main, lambda x, gain, flip: x.flip(0, 1) * gain.exp(), 1, {"X": (5, 8), "flip": 1})


@case
def precise_product_in_place():
    @T.prim_func
    def main(A: tensor(64, 32, dtype="float32"), C: tensor(64, 64, dtype="float32")):
        with T.Kernel(1):
            a, c = T.alloc_shared((64, 16), "float32"), T.alloc_fragment((64, 64), "float32")
            T.copy(C, c)
            for k in T.Pipelined(2, num_stages=2):
                T.copy(A[0, k * 16], a)
                T.gemm(a, a, c, transpose_B=True, precision="tf32x3")
            T.copy(c, C)

    return Case(main, lambda a, c: c + a @ a.T, 0)


@case
def halves_by_role():
    @T.prim_func
    def main(X: tensor(2, 128), Y: tensor(128)):
        with T.Kernel(1, threads=256):
            halves = T.alloc_shared((2, 128), "float64")
            with T.ws(0):
                for j in T.Parallel(128):
                    halves[0, j] = T.sin(X[0, j])
            if T.get_thread_binding() >= 128:
                T.copy(X[1, :], halves[1, :])
            T.sync_threads()
            Y[:] = halves.prod(0)

    return Case(main, lambda x: x[0].sin() * x[1])


@case
def updates_of_one_tensor_in_turn():
    @T.prim_func
    def main(State: tensor(8), X: tensor(8), Y: tensor(8)):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(8):
                State[i] *= 0.5
                State[i] += X[i]
            T.atomic_add(State, X)
            Y[:] = T.sin(State)
            T.atomic_add(State, X)
            Y[:] += State

    return Case(main, lambda state, x: ((state / 2 + 2 * x).sin() + (last := state / 2 + 3 * x), last), 1)


@case
def root_by_iterating_until_it_converges():
    @T.prim_func
    def main(X: tensor(5), Y: tensor(5)):
        with T.Kernel(5, threads=1) as i:
            y = T.alloc_var("float64", init=X[i] + 1)
            while T.abs(y * y - X[i]) > 1e-14:
                y = 0.5 * (y + X[i] / y)
            Y[i] = y

    return Case(main, torch.sqrt, 1, {"X": torch.rand(5) + 0.5})


@case
def strided_by_threads_in_place():
    @T.prim_func
    def main(X: tensor(70)):
        with T.Kernel(1, threads=32):
            for j in range(T.get_thread_binding(), 70, 32):
                X[j] = X[j] * X[j]

    return Case(main, torch.square, 0)


@case
def running_maximum_from_minus_infinity_with_a_learnt_rate():
    @T.prim_func
    def main(X: tensor(3, 8), Rate: tensor(1), Y: tensor(3, 8)):
        with T.Kernel(1, threads=32):
            peak = T.full(8, -T.infinity("float64"), "float64")
            for k in range(3):
                old = +peak
                peak[:] = T.max(peak, X[k, :])
                Y[k, :] = T.exp((old - peak) * Rate[0])

    def formula(x, rate):
        return F.pad((-x.cummax(0).values.diff(dim=0) * rate).exp(), (0, 0, 1, 0))

    return Case(main, formula, 1, {"Rate": torch.tensor([0.7])})
