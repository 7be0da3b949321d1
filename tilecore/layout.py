"""Layouts for `T.annotate_layout` and `T.Parallel(loop_layout=...)`."""

from tilecore.language.layouts import Fragment, Layout, make_linear_layout, make_swizzled_layout

__all__ = ["Fragment", "Layout", "make_linear_layout", "make_swizzled_layout"]
