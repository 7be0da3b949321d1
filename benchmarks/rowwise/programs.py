"""Each block loads some rows, applies one operation, and stores the results."""

from rowwise.rows import K


def sort(T, rows, width, height, threads):
    shape = rows, width

    @T.prim_func
    def sort(X: T.Tensor(shape, "float32"), Y: T.Tensor(shape, "float32"), Order: T.Tensor(shape, "int32")):
        with T.Kernel(rows // height, threads=threads) as block:
            x = T.alloc_fragment((height, width), "float32")
            order = T.alloc_fragment((height, width), "int32")
            T.copy(X[block * height, 0], x)
            T.sort(x, indices=order)
            T.copy(x, Y[block * height, 0])
            T.copy(order, Order[block * height, 0])

    return sort


def topk(T, rows, width, height, threads):
    @T.prim_func
    def topk(
        X: T.Tensor((rows, width), "float32"), Y: T.Tensor((rows, K), "float32"), Order: T.Tensor((rows, K), "int32")
    ):
        with T.Kernel(rows // height, threads=threads) as block:
            x = T.alloc_fragment((height, width), "float32")
            best = T.alloc_fragment((height, K), "float32")
            order = T.alloc_fragment((height, K), "int32")
            T.copy(X[block * height, 0], x)
            T.topk(x, best, order)
            T.copy(best, Y[block * height, 0])
            T.copy(order, Order[block * height, 0])

    return topk


def argmax(T, rows, width, height, threads):
    @T.prim_func
    def argmax(X: T.Tensor((rows, width), "float32"), Where: T.Tensor((rows,), "int32")):
        with T.Kernel(rows // height, threads=threads) as block:
            x = T.alloc_fragment((height, width), "float32")
            where = T.alloc_fragment((height,), "int32")
            T.copy(X[block * height, 0], x)
            T.reduce_argmax(x, where)
            T.copy(where, Where[block * height])

    return argmax


def cumsum(T, rows, width, height, threads, by_function=False):
    @T.prim_func
    def cumsum(X: T.Tensor((rows, width), "float32"), Y: T.Tensor((rows, width), "float32")):
        with T.Kernel(rows // height, threads=threads) as block:
            x = T.alloc_fragment((height, width), "float32")
            T.copy(X[block * height, 0], x)
            if by_function:
                T.scan(x, lambda a, b: a + b)
            else:
                T.cumsum(x, dim=1)
            T.copy(x, Y[block * height, 0])

    return cumsum


def scan(T, *sizes):
    return cumsum(T, *sizes, by_function=True)
