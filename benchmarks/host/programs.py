"""The programs, none of which is written for a processor's sake. The last parameter of each is its output."""

import tilecore.language as T

GROUP = 64  # four-bit weights that share a scale


def linear(M, N, K, dtype="float32", total_dtype="float32", tile=(128, 128, 64), transposed=True):
    bm, bn, bk = tile

    @T.prim_func
    def linear(
        X: T.Tensor((M, K), dtype),
        W: T.Tensor((N, K) if transposed else (K, N), dtype),
        Y: T.Tensor((M, N), total_dtype),
    ):
        with T.Kernel(T.ceildiv(N, bn), T.ceildiv(M, bm)) as (col, row):
            x = T.alloc_shared((bm, bk), dtype)
            w = T.alloc_shared((bn, bk) if transposed else (bk, bn), dtype)
            total = T.alloc_fragment((bm, bn), total_dtype)
            T.clear(total)
            for step in T.Pipelined(T.ceildiv(K, bk), num_stages=2):
                T.copy(X[row * bm, step * bk], x)
                T.copy(W[col * bn, step * bk] if transposed else W[step * bk, col * bn], w)
                T.gemm(x, w, total, transpose_B=transposed)
            T.copy(total, Y[row * bm, col * bn])

    return linear


#: For each way to store weights: their tensor's type, how many of them an element holds, and how to read one.
WEIGHTS = {
    "float32": ("float32", 1, lambda W, n, k: W[n, k]),
    "bfloat16": ("bfloat16", 1, lambda W, n, k: W[n, k]),
    "int8": ("int8", 1, lambda W, n, k: W[n, k]),
    "int4": ("int4", 1, lambda W, n, k: W[n, k]),
    "nibbles": ("uint8", 2, lambda W, n, k: ((T.cast(W[n, k // 2], "int32") >> (k % 2 * 4)) & 15) - 8),
    "words": ("int32", 8, lambda W, n, k: ((W[n, k // 8] >> (k % 8 * 4)) & 15) - 8),
}


def gemv(N, K, weights, rows=16, depth=None):
    """By tiles: a block multiplies a few rows by the vector, and sums each."""
    dtype, packing, weight = WEIGHTS[weights]
    depth = depth or K

    @T.prim_func
    def gemv(W: T.Tensor((N, K // packing), dtype), X: T.Tensor((K,), "float32"), Y: T.Tensor((N,), "float32")):
        with T.Kernel(T.ceildiv(N, rows)) as block:
            products = T.alloc_fragment((rows, depth), "float32")
            total = T.alloc_fragment((rows,), "float32")
            T.clear(products)
            for step in T.serial(K // depth):
                for i, j in T.Parallel(rows, depth):
                    k = step * depth + j
                    products[i, j] += T.cast(weight(W, block * rows + i, k), "float32") * X[k]
            T.reduce_sum(products, total, dim=1)
            T.copy(total, Y[block * rows])

    return gemv


def gemv_by_threads(N, K, threads=128):
    """A thread for each row."""

    @T.prim_func
    def gemv(W: T.Tensor((N, K), "float32"), X: T.Tensor((K,), "float32"), Y: T.Tensor((N,), "float32")):
        with T.Kernel(T.ceildiv(N, threads), threads=threads) as block:
            row = block * threads + T.get_thread_binding()
            total = T.alloc_var("float32", init=0)
            for k in T.serial(K):
                total += W[row, k] * X[k]
            Y[row] = total

    return gemv


def gemv_by_warps(N, K, dtype="float32", total_dtype="float32", run=4, dp4a=False, team=16, rows=8):
    """A team of threads for each row, in which each loads a run of neighbouring elements at a time."""

    @T.prim_func
    def gemv(W: T.Tensor((N, K), dtype), X: T.Tensor((K,), dtype), Y: T.Tensor((N,), total_dtype)):
        with T.Kernel(T.ceildiv(N, rows), threads=(team, rows)) as block:
            member, row = T.get_thread_binding(0), T.get_thread_binding(1)
            w, x = T.alloc_local((run,), dtype), T.alloc_local((run,), dtype)
            part = T.alloc_local((1,), total_dtype)
            totals = T.alloc_shared((rows,), total_dtype)
            T.clear(totals)
            T.clear(part)
            for step in T.serial(T.ceildiv(K, team * run)):
                for v in T.vectorized(run):
                    w[v] = W[block * rows + row, (step * team + member) * run + v]
                    x[v] = X[(step * team + member) * run + v]
                if dp4a:
                    for v in T.serial(run // 4):
                        T.dp4a(w[v * 4], x[v * 4], part[0])
                else:
                    for v in T.serial(run):
                        part[0] += T.cast(w[v], total_dtype) * T.cast(x[v], total_dtype)
            T.atomic_add(totals[row], part[0])
            T.copy(totals, Y[block * rows])

    return gemv


def integer_gemv(N, K, dp4a, rows=16):
    @T.prim_func
    def gemv(W: T.Tensor((N, K), "int8"), X: T.Tensor((K,), "int8"), Y: T.Tensor((N,), "int32")):
        with T.Kernel(T.ceildiv(N, rows)) as block:
            products = T.alloc_fragment((rows, K // 4 if dp4a else K), "int32")
            total = T.alloc_fragment((rows,), "int32")
            for i, j in T.Parallel(*products.shape):
                if dp4a:
                    products[i, j] = 0
                    T.dp4a(W[block * rows + i, j * 4], X[j * 4], products[i, j])
                else:
                    products[i, j] = T.cast(W[block * rows + i, j], "int32") * T.cast(X[j], "int32")
            T.reduce_sum(products, total, dim=1)
            T.copy(total, Y[block * rows])

    return gemv


def tiled_gelu(M, N, exact, tile=(64, 64)):
    @T.prim_func
    def gelu(X: T.Tensor((M, N), "float32"), Y: T.Tensor((M, N), "float32")):
        with T.Kernel(T.ceildiv(N, tile[1]), T.ceildiv(M, tile[0])) as (col, row):
            staged = T.alloc_shared(tile, "float32")
            held = T.alloc_fragment(tile, "float32")
            T.copy(X[row * tile[0], col * tile[1]], staged)
            for i, j in T.Parallel(*tile):
                x = staged[i, j]
                odd = T.erf(x * 0.5**0.5) if exact else T.tanh(0.7978845608028654 * (x + 0.044715 * x * x * x))
                held[i, j] = 0.5 * x * (1 + odd)
            T.copy(held, Y[row * tile[0], col * tile[1]])

    return gelu
