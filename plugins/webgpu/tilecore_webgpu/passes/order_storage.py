"""Which barriers must order storage buffers too. That makes one wait for the loads in flight, so few should."""

from __future__ import annotations

from collections.abc import Iterator

import attrs

from tilecore.analysis import Aliases, Footprint
from tilecore.context import PassContext, Phase
from tilecore.ir import Body, For, Kernel, Launch, Scope, Stmt, Sync, While, visit
from tilecore_webgpu.nodes import Spill, StorageSync


@attrs.frozen
class OrderStorage:
    """Strengthen each barrier that may stand between two accesses to written tensors or spilled tiles."""

    name = "webgpu-order-storage"
    phase = Phase.FINISH
    after = ("webgpu-converge",)

    def __call__(self, kernel: Kernel, ctx: PassContext) -> Kernel:
        return visit.map_launch_bodies(kernel, lambda launch: _ordered(kernel, launch))


def _ordered(kernel: Kernel, launch: Launch) -> Body:
    aliases = Aliases(kernel, launch)
    changing = {
        root
        for root in Footprint.of(launch.body).touched
        if not root or root.memory is Spill.STORAGE or (root.scope is Scope.GLOBAL and not aliases.is_read_only(root))
    }

    def marked(body: Body, is_preceded: bool, is_followed: bool) -> Iterator[Stmt]:
        users = [at for at, stmt in enumerate(body) if not changing.isdisjoint(Footprint.of(stmt).touched)]
        first, last = (users[0], users[-1]) if users else (len(body), -1)
        for at, stmt in enumerate(body):
            repeats = isinstance(stmt, For | While) and at in users
            around = is_preceded or repeats or first < at, is_followed or repeats or at < last
            if isinstance(stmt, Sync) and all(around):
                yield StorageSync(loc=stmt.loc)
            else:
                yield visit.map_bodies(stmt, lambda inner: marked(inner, *around))  # noqa: B023

    return tuple(marked(launch.body, False, False))
