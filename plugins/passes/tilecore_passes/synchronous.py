"""The first step of a backend on which every statement finishes before the next begins."""

from __future__ import annotations

from tilecore.context import PassContext
from tilecore.ir import Async, Body, Commit, Stmt, SyncWarp, Wait, visit


def synchronous(body: Body, ctx: PassContext) -> Body:
    """Apply the plugins' lowering rules, and do asynchronous work where it is started, with no waits."""

    def lower(stmt: Stmt) -> visit.Replacement:
        for rule in ctx.lowering_rules:
            if (replacement := rule(stmt, ctx)) is not None:
                return synchronous(visit.as_body(replacement, stmt), ctx)
        match stmt:
            case Async(_, started):
                return started
            case Commit() | Wait() | SyncWarp():
                return ()
        return None

    return visit.rewrite(body, lower)
