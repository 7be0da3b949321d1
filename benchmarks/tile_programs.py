"""The programs of programs.py as tile expressions. They take the same arguments."""

LOG2_E = 1.4426950408889634


def matmul(T, M, N, K, dtype, out_dtype, b_transposed, tile, stages, threads):
    bm, bn, bk = tile
    right = (N, K) if b_transposed else (K, N)

    @T.prim_func
    def matmul(A: T.Tensor((M, K), dtype), B: T.Tensor(right, dtype), C: T.Tensor((M, N), out_dtype)):
        with T.Kernel(T.ceildiv(N, bn), T.ceildiv(M, bm), threads=threads) as (col, row):
            rows, cols, total = slice(row * bm, (row + 1) * bm), slice(col * bn, (col + 1) * bn), T.zeros((bm, bn))
            for step in T.Pipelined(T.ceildiv(K, bk), num_stages=stages):
                depth = slice(step * bk, (step + 1) * bk)
                total += A[rows, depth] @ (B[cols, depth].T if b_transposed else B[depth, cols])
            C[rows, cols] = total

    return matmul


def attention(T, batch, heads, length, dim, dtype, causal, tile, stages, threads):
    (bq, bk), scale, Heads = tile, dim**-0.5 * LOG2_E, T.Tensor((batch, heads, length, dim), dtype)
    assert length % bk == 0

    @T.prim_func
    def attention(Q: Heads, K: Heads, V: Heads, Out: Heads):
        with T.Kernel(T.ceildiv(length, bq), heads, batch, threads=threads) as (block, h, n):
            rows = slice(block * bq, (block + 1) * bq)
            mixed, mass, peak = T.zeros((bq, dim)), T.zeros(bq), T.full(bq, -T.infinity("float32"))
            for step in T.Pipelined(T.ceildiv((block + 1) * bq, bk) if causal else length // bk, num_stages=stages):
                keys = slice(step * bk, (step + 1) * bk)
                logits = Q[n, h, rows, :] @ K[n, h, keys, :].T
                if causal:
                    visible = step * bk + T.arange(bk) <= block * bq + T.arange(bq)[:, None]
                    logits[:] = T.if_then_else(visible, logits, -T.infinity("float32"))
                new_peak = T.max(peak, logits.max(1))
                decay = T.exp2((peak - new_peak) * scale)
                peak[:] = new_peak
                weights = T.exp2(logits * scale - peak[:, None] * scale)
                mass[:] = mass * decay + weights.sum(1)
                mixed *= decay[:, None]
                mixed += weights.astype(dtype) @ V[n, h, keys, :]
            Out[n, h, rows, :] = mixed / mass[:, None]

    return attention


def rms_norm(T, M, N, dtype, rows, threads):
    @T.prim_func
    def rms_norm(X: T.Tensor((M, N), dtype), W: T.Tensor((N,), dtype), Y: T.Tensor((M, N), dtype)):
        with T.Kernel(T.ceildiv(M, rows), threads=threads) as block:
            x = X[block * rows : (block + 1) * rows, :].astype("float32")
            Y[block * rows : (block + 1) * rows, :] = x * T.rsqrt((x * x).mean(1, keepdim=True) + 1e-6) * W

    return rms_norm


def softmax(T, M, N, dtype, rows, threads):
    @T.prim_func
    def softmax(X: T.Tensor((M, N), dtype), Y: T.Tensor((M, N), dtype)):
        with T.Kernel(T.ceildiv(M, rows), threads=threads) as block:
            x = X[block * rows : (block + 1) * rows, :].astype("float32")
            weights = T.exp(x - x.max(1, keepdim=True))
            Y[block * rows : (block + 1) * rows, :] = weights / weights.sum(1, keepdim=True)

    return softmax
