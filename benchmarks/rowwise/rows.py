"""The rows of the suite `rows`. Each matrix has as many elements, whatever its width."""

from rows import Row

ELEMENTS, WIDTHS, K = 1 << 25, [64 << power for power in range(8)], 8
#: For each operation, the elements that a thread has and the fewest threads, in each configuration.
SHARES = {
    "sort": [(16, 128), (32, 64)],
    "topk": [(32, 128), (64, 64), (64, 32)],
    "argmax": [(8, 256), (16, 128), (32, 128), (32, 256)],
    "cumsum": [(4, 128), (8, 128), (16, 128), (32, 128)],
    "scan": [(4, 128), (8, 128), (16, 128), (32, 128)],
}


def tiling(width, each, threads):
    """The rows and the threads of a block."""
    threads = min(max(threads, width // each), 1024)
    return max(threads * each // width, 1), threads


def row(name, width):
    configs = list(dict.fromkeys(tiling(width, *share) for share in SHARES[name]))
    return Row(name, (ELEMENTS // width, width), configs, "rowwise.programs", (configs[0][0] * 2, width))


ROWS = {f"{name} {width}": row(name, width) for name in SHARES for width in WIDTHS}
