"""What passes may ask about a program. Each answer is conservative: "may" unless there is a proof of "cannot".

| Question                                                | Ask           |
|---------------------------------------------------------|---------------|
| Where am I, and what is known here?                     | `Site`        |
| What does this name stand for?                          | `Definitions` |
| Which buffers does this code use?                       | `Footprint`   |
| Which elements, under what guard, from which threads?   | `accesses`    |
| Can two pieces of code change places?                   | `Aliases`     |
| Can two accesses meet, across iterations or threads?    | `Conflicts`   |
| Do all threads agree on this value?                     | `Uniformity`  |
| Are this buffer's contents needed later?                | `Liveness`    |
| From which statement to which does it need its memory?  | `lifetimes`   |
"""

from tilecore.analysis.access import Access, accesses, own_accesses
from tilecore.analysis.aliases import Aliases
from tilecore.analysis.conflicts import Conflicts
from tilecore.analysis.definitions import Definitions, conjuncts
from tilecore.analysis.footprint import Footprint, is_collective, leaves_loop, may_return, orders_roles
from tilecore.analysis.lifetimes import Lifetime, lifetimes
from tilecore.analysis.liveness import Liveness, overwrites
from tilecore.analysis.uniformity import Uniformity
from tilecore.analysis.walk import (
    Path,
    Position,
    Site,
    ThreadGroup,
    nested_bodies,
    rewrite_at,
    rewrite_bodies,
    rewrite_within,
    walk_at,
)

__all__ = [
    "Access", "Aliases", "Conflicts", "Definitions", "Footprint", "Lifetime", "Liveness", "Path", "Position", "Site",
    "ThreadGroup", "Uniformity", "accesses", "conjuncts", "is_collective", "leaves_loop", "lifetimes", "may_return",
    "nested_bodies", "orders_roles", "overwrites", "own_accesses", "rewrite_at", "rewrite_bodies", "rewrite_within",
    "walk_at",
]  # fmt: skip
