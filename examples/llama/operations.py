"""Every operation of a Llama model. The same source runs on the CPU and on a GPU, and only the tiles' sizes differ.

Activations are float32. A weight `W` is float32, bfloat16, int8 or int4, and the last two come with `Scales`, one for
each few neighbours of a row. The tiles of GEMMs and the cache of keys and values are of the type `dtype`.
"""

import math

import tilecore
import tilecore.language as T

tokens = T.dynamic("tokens")


@T.macro
def follow():
    """On a GPU, wait for the kernel before, and let the next one get ready meanwhile."""
    T.pdl_sync()
    T.pdl_trigger()


def weight(W, Scales, n, k):
    value = T.cast(W[n, k], "float32")
    return value if Scales is None else value * Scales[n, k // (W.shape[1] // Scales.shape[1])]


def swiglu(gate, up):
    return gate / (1 + T.exp(-gate)) * up


def gemm(a, b, c, **options):
    """Tensor cores would round float32 operands to ten bits, unless they are asked for more."""
    T.gemm(a, b, c, precision="tf32x3" if a.dtype == "float32" else "tf32", **options)


@tilecore.jit
def embed(Tokens, W, Scales, stored):
    N, K, groups = T.const("N, K, groups")
    Tokens: T.Tensor((tokens,), "int32")
    W: T.Tensor((N, K), stored)
    Scales: T.Tensor((N, groups), "float32") | None
    Y = T.empty((tokens, K), "float32")
    with T.Kernel(tokens) as t:
        for k in T.Parallel(K):
            Y[t, k] = weight(W, Scales, Tokens[t], k)
    return Y


@tilecore.jit
def rms_norm(X, Gain, epsilon):
    K = T.const("K")
    X: T.Tensor((tokens, K), "float32")
    Gain: T.Tensor((K,), "float32")
    Y = T.empty((tokens, K), "float32")
    with T.Kernel(tokens) as t:
        follow()
        x = X[t, :]
        Y[t, :] = x * T.rsqrt((x * x).mean() + epsilon) * Gain[:]
    return Y


@tilecore.jit
def linear(X, W, Scales, Residual, stored, is_gated, dtype, tile):
    """`X @ W.T`, plus the residual. If `is_gated`, neighbouring columns are a gate and its input."""
    (bm, bn, bk), (N, K, groups) = tile, T.const("N, K, groups")
    X: T.Tensor((tokens, K), "float32")
    W: T.Tensor((N, K), stored)
    Scales: T.Tensor((N, groups), "float32") | None
    Residual: T.Tensor((tokens, N), "float32") | None
    Y = T.empty((tokens, N // 2 if is_gated else N), "float32")
    with T.Kernel(T.ceildiv(N, bn), T.ceildiv(tokens, bm)) as (col, row):
        x, w = T.alloc_shared((bm, bk), dtype), T.alloc_shared((bn, bk), dtype)
        total = T.alloc_fragment((bm, bn), "float32")
        follow()
        T.clear(total)
        for step in T.Pipelined(T.ceildiv(K, bk), num_stages=2):
            T.copy(X[row * bm, step * bk], x)
            for i, j in T.Parallel(bn, bk):
                w[i, j] = weight(W, Scales, col * bn + i, step * bk + j)
            gemm(x, w, total, transpose_B=True)
        if is_gated:
            for i, j in T.Parallel(bm, bn // 2):
                Y[row * bm + i, col * bn // 2 + j] = swiglu(total[i, 2 * j], total[i, 2 * j + 1])
        else:
            for i, j in T.Parallel(bm, bn):
                m, n = row * bm + i, col * bn + j
                Y[m, n] = total[i, j] if Residual is None else total[i, j] + Residual[m, n]
    return Y


@tilecore.jit
def matvec(X, Gain, W, Scales, Residual, stored, is_gated, epsilon, tile):
    """`linear` for one token, after `rms_norm` if there is a gain. A GPU's tensor cores would have nothing to do."""
    (bn, bk, threads), (N, K, groups) = tile, T.const("N, K, groups")
    X: T.Tensor((1, K), "float32")
    Gain: T.Tensor((K,), "float32") | None
    W: T.Tensor((N, K), stored)
    Scales: T.Tensor((N, groups), "float32") | None
    Residual: T.Tensor((1, N), "float32") | None
    Y = T.empty((1, N // 2 if is_gated else N), "float32")
    with T.Kernel(T.ceildiv(N, bn), threads=threads) as block:
        products = T.alloc_fragment((bn, bk), "float32")
        total = T.alloc_shared((bn,), "float32")
        follow()
        T.clear(products)
        for step in T.unroll(T.ceildiv(K, bk)):
            for i, j in T.Parallel(bn, bk):
                k = step * bk + j
                x = X[0, k] if Gain is None else X[0, k] * Gain[k]
                products[i, j] += weight(W, Scales, block * bn + i, k) * x
        total[:] = products[:, :].sum(1) * (1 if Gain is None else T.rsqrt((X[0, :] * X[0, :]).mean() + epsilon))
        if is_gated:
            for i in T.Parallel(bn // 2):
                Y[0, block * bn // 2 + i] = swiglu(total[2 * i], total[2 * i + 1])
        else:
            for i in T.Parallel(bn):
                Y[0, block * bn + i] = total[i] if Residual is None else total[i] + Residual[0, block * bn + i]
    return Y


@tilecore.jit
def rotate(QKV, Angles, Start, Keys, Values, heads):
    """Rotate queries and keys by their positions, and put the keys and values in the cache.

    Returns the queries. Those that share a head of keys are the rows of one matrix, token by token.
    """
    shared, context, dim = T.const("shared, context, dim")
    QKV: T.Tensor((tokens, (heads + 2 * shared) * dim), "float32")
    Angles: T.Tensor((context, 2, dim), "float32")  # cosines, and sines with the sign that each half needs
    Start: T.Tensor((1,), "int32")
    Keys: T.Tensor((shared, context, dim), Keys.dtype)
    Values: T.Tensor((shared, context, dim), Values.dtype)
    group, half = heads // shared, dim // 2
    Q = T.empty((shared, tokens * group, dim), Keys.dtype)
    with T.Kernel(shared, tokens) as (h, t):
        follow()
        at = Start[0] + t

        def rotated(head, side, j):
            own, other = (QKV[t, head * dim + each * half + j] for each in (side, 1 - side))
            return own * Angles[at, 0, side * half + j] + other * Angles[at, 1, side * half + j]

        for g, side, j in T.Parallel(group, 2, half):
            Q[h, t * group + g, side * half + j] = rotated(h * group + g, side, j)
        for side, j in T.Parallel(2, half):
            Keys[h, at, side * half + j] = rotated(heads + h, side, j)
            Values[h, at, side * half + j] = QKV[t, (heads + shared + h) * dim + side * half + j]
    return Q


@tilecore.jit
def attend(Q, Keys, Values, Start, heads, tile):
    """Causal attention over the cache, with an online softmax."""
    (bq, bk), (shared, context, dim), rows = tile, T.const("shared, context, dim"), T.dynamic("rows")
    Q: T.Tensor((shared, rows, dim), Q.dtype)
    Keys: T.Tensor((shared, context, dim), Keys.dtype)
    Values: T.Tensor((shared, context, dim), Values.dtype)
    Start: T.Tensor((1,), "int32")
    group, scale = heads // shared, dim**-0.5 * math.log2(math.e)
    Y = T.empty((rows // group, heads * dim), "float32")
    with T.Kernel(T.ceildiv(rows, bq), shared) as (block, h):
        q, weights = T.alloc_shared((bq, dim), Q.dtype), T.alloc_shared((bq, bk), Q.dtype)
        k, v = T.alloc_shared((bk, dim), Q.dtype), T.alloc_shared((bk, dim), Q.dtype)
        logits, mixed = T.alloc_fragment((bq, bk), "float32"), T.alloc_fragment((bq, dim), "float32")
        peak, decay, mass = (T.alloc_fragment((bq,), "float32") for _ in range(3))
        follow()
        start, first = Start[0], block * bq
        T.copy(Q[h, first, 0], q)
        T.clear(mixed)
        T.clear(mass)
        T.fill(peak, -T.infinity("float32"))
        for step in T.Pipelined((start + (T.min(first + bq, rows) - 1) // group) // bk + 1, num_stages=2):
            T.copy(Keys[h, step * bk, 0], k)
            gemm(q, k, logits, transpose_B=True, clear_accum=True)
            for i, j in T.Parallel(bq, bk):
                is_past = step * bk + j <= start + (first + i) // group
                logits[i, j] = T.if_then_else(is_past, logits[i, j] * scale, -T.infinity("float32"))
            T.copy(peak, decay)
            T.reduce_max(logits, peak, dim=1, clear=False)
            for i in T.Parallel(bq):
                decay[i] = T.exp2(decay[i] - peak[i])
                mass[i] *= decay[i]
            for i, j in T.Parallel(bq, bk):
                logits[i, j] = T.exp2(logits[i, j] - peak[i])
            T.reduce_sum(logits, mass, dim=1, clear=False)
            T.copy(logits, weights)
            for i, j in T.Parallel(bq, dim):
                mixed[i, j] *= decay[i]
            T.copy(Values[h, step * bk, 0], v)
            gemm(weights, v, mixed)
        for i, j in T.Parallel(bq, dim):
            if first + i < rows:
                Y[(first + i) // group, (h * group + (first + i) % group) * dim + j] = mixed[i, j] / mass[i]
    return Y


@tilecore.jit
def choose(Logits, Token, Start, count: T.int32, chunk=2048):
    """Put the likeliest token in `Token`, and move `Start` past the `count` tokens that led to it."""
    N = T.const("N")
    Logits: T.Tensor((1, N), "float32")
    Token: T.Tensor((1,), "int32")
    Start: T.Tensor((1,), "int32")
    chunks = T.ceildiv(N, chunk)
    Peaks, Places = T.alloc_global((chunks,), "float32"), T.alloc_global((chunks,), "int32")
    with T.Kernel(chunks) as block:
        logits = T.alloc_fragment((chunk,), "float32")
        for j in T.Parallel(chunk):
            logits[j] = T.if_then_else(block * chunk + j < N, Logits[0, block * chunk + j], -T.infinity("float32"))
        Peaks[block], Places[block] = logits[:].max(), block * chunk + logits[:].argmax()
    with T.Kernel(1):
        best = Peaks[:].argmax()
        if T.get_thread_binding() == 0:
            Token[0] = Places[best]
            Start[0] += count
