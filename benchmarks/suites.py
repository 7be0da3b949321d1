"""The GPU benchmark's suites. Each is a package with its `rows` and its `workloads`, which alone need torch."""

import importlib

PACKAGES = {suite: suite for suite in ("headline", "everyday", "model", "consumer")} | {"rows": "rowwise"}
SUITES = {suite: importlib.import_module(f"{package}.rows").ROWS for suite, package in PACKAGES.items()}
#: For a module of programs, the one that has them in Triton.
TRITON_PEERS = {"programs": "triton_peer", "rowwise.programs": "rowwise.triton_peer"}
ROWS = {name: row for rows in SUITES.values() for name, row in rows.items()}
SUITE_OF = {name: suite for suite, rows in SUITES.items() for name in rows}


def workloads(name):
    """The module whose `of(row)` makes this row's workload."""
    return importlib.import_module(f"{PACKAGES[SUITE_OF[name]]}.workloads")
