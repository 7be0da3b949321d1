"""Runs kernels through the `wgpu` package, which only `adapter.py` imports."""
