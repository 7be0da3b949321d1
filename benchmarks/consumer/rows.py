"""The consumer suite's rows."""

import dataclasses

from headline import rows as headline

#: Rows, columns, the step along K for 16-bit operands, stages and threads.
MATMUL = [
    (128, 256, 64, 2, 256),
    (128, 256, 32, 3, 256),
    (256, 128, 64, 2, 256),
    (128, 128, 64, 2, 128),
    (128, 128, 32, 3, 128),
    (128, 128, 64, 3, 256),
]
ATTENTION = [((128, 64), 2, 256), ((128, 64), 1, 128), ((128, 128), 1, 256), ((128, 32), 2, 128), ((64, 64), 2, 128)]
ATTENTION += [((256, 32), 2, 256), ((256, 64), 1, 256), ((256, 64), 2, 256)]


def smaller(row):
    if row.function == "attention":
        return dataclasses.replace(row, configs=ATTENTION)
    depth = 2 if row.shape[3].startswith("float8") else 1
    return dataclasses.replace(row, configs=[((m, n, k * depth), *rest) for m, n, k, *rest in MATMUL])


ROWS = {f"99K {name}": smaller(row) for name, row in headline.ROWS.items() if row.function in ("matmul", "attention")}
