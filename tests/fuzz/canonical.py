"""Comparing the canonical IR of two kernels, up to names, source lines and the order of integer sums."""

import difflib

import attrs

import tilecore
from tilecore import ir
from tilecore.analysis import Aliases, Footprint, Uniformity
from tilecore.ir.linear import INDEX_TYPES, Linear
from tilecore.ir.text.writing import Writer
from tilecore_passes.analysis.protocols import has_own_protocol
from tilecore_passes.canonical import CANONICAL_PASSES

from .respell import RULES


class _Numbering(Writer):
    """Calls variables and buffers by the order in which they first appear."""

    def name(self, node):
        return self.names.setdefault(node, f"_{len(self.names)}")

    def spell(self, expr, within):
        """The order of an integer sum's terms changes no instruction."""
        if len((total := Linear.of(expr)).terms) < 2:
            return super().spell(expr, within)
        terms = sorted(f"{factor} * ({self.expr(term)})" for term, factor in total.terms.items())
        return f"({' + '.join(terms)} + {total.constant})"


def _with_products_unnamed(kernel):
    """A name makes an integer product wrap, so the canonical form has to keep it wherever the program put it."""
    products, loaded = {}, set()

    def rule(stmt):
        stmt = ir.visit.map_operands(stmt, lambda operand: ir.visit.substitute(operand, products))
        if isinstance(stmt, ir.Let) and stmt.value.dtype in INDEX_TYPES:
            parts = [part for part in ir.visit.subexpressions([stmt.value]) if not part.pure or part.free & loaded]
            if any(isinstance(part, ir.Op) and part.name == "mul" for part in parts):
                products[stmt.var] = stmt.value
                return []
            if parts:
                loaded.add(stmt.var)
        return [ir.visit.map_bodies(stmt, unnamed)]

    def unnamed(body):
        return tuple(new for stmt in body for new in rule(stmt))

    return ir.visit.map_launch_bodies(kernel, lambda launch: unnamed(launch.body))


def free_rules(kernel):
    """The respellings that must cost a kernel nothing.

    A barrier may be part of a protocol, and the shape of a loop decides who holds what, which some programs can tell.
    """
    rules = [*RULES, "as_loop"]
    for launch in kernel.launches:
        stmts, uniformity = list(ir.visit.walk(launch.body)), Uniformity.of(launch)
        has_divergent_barrier = any(Footprint.of(s).orders_memory and uniformity.diverges(s) for s in stmts)
        if has_divergent_barrier or has_own_protocol(launch, Aliases(kernel, launch)):
            rules = [rule for rule in rules if rule != "barrier"]
        if any(map(uniformity.sees_thread, ir.visit.find(launch.body, ir.Parallel))):
            rules = [rule for rule in rules if rule != "as_loop"]
    return rules


def difference(plain, respelled):
    """The lines in which two kernels' canonical forms differ, or "" if they agree."""
    kernels = [tilecore.lower(function, "cuda:sm_90a", until=CANONICAL_PASSES[-1]) for function in (plain, respelled)]
    kernels = [attrs.evolve(kernel, notes=(), history=None, in_place=()) for kernel in kernels]
    first, second = (_Numbering().kernel(_with_products_unnamed(kernel)) for kernel in kernels)
    if first == second:
        return ""
    lines = difflib.unified_diff(*(Writer().kernel(kernel) for kernel in kernels), n=1, lineterm="")
    return "\n".join(["the canonical forms differ", *list(lines)[2:]])
