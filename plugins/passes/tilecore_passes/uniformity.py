"""Which values may differ between the threads of a block."""

from __future__ import annotations

from collections.abc import Iterable, Set

import attrs

from tilecore.ir import (
    Address,
    Body,
    Buffer,
    Expr,
    For,
    If,
    Jump,
    Launch,
    Let,
    Load,
    Mode,
    Parallel,
    Scope,
    Stmt,
    Threads,
    Var,
    While,
    visit,
)


def leaves_loop(body: Body) -> bool:
    """Whether a `break` or `continue` in this code belongs to a loop around it."""
    for stmt in body:
        if isinstance(stmt, Jump) and stmt.kind != "return":
            return True
        if not isinstance(stmt, For | While) and any(map(leaves_loop, visit.bodies(stmt))):
            return True
    return False


@attrs.frozen
class Uniformity:
    """The variables and the local root buffers that may differ between the threads that reach their uses."""

    vars: Set[Var]
    locals: Set[Buffer]

    @staticmethod
    def of(launch: Launch) -> Uniformity:
        variables: set[Var] = {launch.thread}
        locals_: set[Buffer] = set()
        result = Uniformity(variables, locals_)
        roles = _roles_using_locals(launch)

        def spread(body: Body, divergent: bool, role: Threads | None) -> None:
            for stmt in body:
                varies = any(map(result.varies, visit.operands(stmt)))
                if isinstance(stmt, Let | For):
                    variables.update([stmt.var] if varies else [])
                else:
                    variables.update(visit.bound(stmt))
                for effect in stmt.effects():
                    if effect.mode is not Mode.READ and effect.region and effect.region.buffer.scope is Scope.LOCAL:
                        root = effect.region.buffer.root
                        opaque = any(isinstance(operand, Address) for operand in visit.operands(stmt))
                        if varies or divergent or opaque or (role is not None and len(roles[root]) > 1):
                            locals_.add(root)
                inside = divergent or (not isinstance(stmt, Threads) and result.diverges(stmt))
                for inner in visit.bodies(stmt):
                    spread(inner, inside, stmt if isinstance(stmt, Threads) else role)

        known = None
        while known != (known := len(variables) + len(locals_)):
            spread(launch.body, False, None)
        return result

    def with_varying(self, variables: Iterable[Var]) -> Uniformity:
        return attrs.evolve(self, vars=self.vars | set(variables))

    def varies(self, expr: Expr) -> bool:
        if not self.vars.isdisjoint(expr.free):
            return True
        if expr.pure and expr.dtype != "handle":
            return False
        places = [each for each in visit.subexpressions([expr]) if isinstance(each, Load | Address)]
        return any(place.buffer.root in self.locals for place in places)

    def diverges(self, stmt: Stmt) -> bool:
        """Whether threads that reach a statement together may run its bodies differently."""
        if isinstance(stmt, For | While) and self._jumps_apart(stmt.body):
            return True
        if isinstance(stmt, If | For | While):
            return any(map(self.varies, visit.operands(stmt)))
        return isinstance(stmt, Parallel | Threads)

    def _jumps_apart(self, body: Body) -> bool:
        branches = [stmt for stmt in body if not isinstance(stmt, For | While) and leaves_loop((stmt,))]
        return any(self.diverges(stmt) or any(map(self._jumps_apart, visit.bodies(stmt))) for stmt in branches)


def _roles_using_locals(launch: Launch) -> dict[Buffer, set[tuple[int, int]]]:
    """A local that one role writes stays uniform if no other range of threads reads it."""
    users: dict[Buffer, set[tuple[int, int]]] = {}

    def scan(body: Body, role: tuple[int, int]) -> None:
        for stmt in body:
            for effect in visit.own_effects(stmt):
                if effect.region and effect.region.buffer.scope is Scope.LOCAL:
                    readers = users.setdefault(effect.region.buffer.root, set())
                    if effect.mode is Mode.READ or role != (0, launch.threads):
                        readers.add(role)
            for inner in visit.bodies(stmt):
                scan(inner, (stmt.first, stmt.count) if isinstance(stmt, Threads) else role)

    if visit.find(launch.body, Threads):
        scan(launch.body, (0, launch.threads))
    return users
