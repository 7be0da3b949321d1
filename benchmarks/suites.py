"""The GPU benchmark's suites. Each is a package with its `rows` and its `workloads`, which alone need torch."""

import importlib

SUITES = {
    suite: importlib.import_module(f"{suite}.rows").ROWS for suite in ("headline", "everyday", "model", "consumer")
}
ROWS = {name: row for rows in SUITES.values() for name, row in rows.items()}
SUITE_OF = {name: suite for suite, rows in SUITES.items() for name in rows}


def workloads(name):
    """The module whose `of(row)` makes this row's workload."""
    return importlib.import_module(f"{SUITE_OF[name]}.workloads")
