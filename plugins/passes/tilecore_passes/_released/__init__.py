"""The modules of release 0.1.0, and where each of their names lives now. Importing one of them builds it from here."""

from __future__ import annotations

import importlib
import importlib.machinery
import types
from typing import Any

_ADAPTERS = "tilecore_passes._released.adapters"

#: By old module, the new ones (within `tilecore_passes`, if they start with a dot) and the names that each now holds.
#: `old=new` is a name that changed. What has no new module is in `adapters`.
_HOMES: dict[str, dict[str, str]] = {
    "alignment": {".transforms.split_by_alignment": "SplitByAlignment"},
    "barriers": {".transforms.place_barriers": "PlaceBarriers free_barriers"},
    "copying": {".canonical.find_copies": "FindCopies"},
    "dividing": {".rewriting.branches": "divided=split_branch"},
    "expanding": {".transforms.expand_operations": "ExpandOperations", _ADAPTERS: "apart"},
    "flattening": {
        ".transforms.flatten_buffers": "FlattenBuffers",
        ".transforms.lower_division": "LowerDivision",
        ".analysis.addresses": "offset span swizzled",
    },
    "guards": {".transforms.guard_bounds": "GuardBounds", ".analysis.addresses": "as_index in_bounds"},
    "hazards": {_ADAPTERS: "Hazards Touch"},
    "layouts.inference": {".layouts.assign_threads": "AssignThreads", ".layouts.infer_layouts": "InferLayouts"},
    "layouts.loops": {".layouts.parallel_loops": "Access=Element accesses=element_accesses", _ADAPTERS: "Loop"},
    "layouts.operands": {".layouts.demands": "Demands LayoutRule meet_demands temporary"},
    "layouts.shapes": {".layouts.construction": "remap", _ADAPTERS: "coalesced replicated team_of"},
    "lifetimes": {
        ".analysis.lifetimes": "Lifetime lifetimes",
        ".analysis.shared_memory": "extent pack place",
        "tilecore.analysis": "overwrites",
    },
    "masks": {".transforms.fold_clears": "FoldClears", ".transforms.split_masks": "SplitMasks"},
    "per_thread": {".transforms.lower_parallel": "LowerParallel", ".analysis.tiles": "at_slot"},
    "pipelining": {".transforms.pipeline_loads": "PipelineLoads"},
    "prefetch": {
        ".analysis.prefetch": "Span loaded_buffer",
        ".analysis.shared_memory": "pitch",
        ".rewriting.multibuffering": "in_slot versions",
        "tilecore.analysis": "Path nested=nested_bodies rewrite_bodies",
        _ADAPTERS: "Replay find_spans positions",
    },
    "reductions": {
        ".transforms.lower_reductions": "LowerReductions",
        ".rewriting.partial_reductions": "Partial",
        _ADAPTERS: "each_register",
    },
    "roles": {
        ".transforms.find_roles": "FindRoles",
        ".transforms.privatize_fragments": "PrivatizeFragments",
        ".rewriting.scopes": "SMALL_FRAGMENT rescoped",
        "tilecore.analysis": "conjuncts",
    },
    "running_sums": {".transforms.defer_reductions": "DeferReductions"},
    "scans": {_ADAPTERS: "scan_in_place"},
    "shared_memory": {
        ".transforms.merge_shared_memory": "MergeSharedMemory",
        ".analysis.shared_memory": "LINE_BYTES bytes_needed placement",
    },
    "simplifying": {
        ".canonical.simplify": "Simplify",
        ".analysis.dead_code": "prune=without_dead_code",
        ".rewriting.simplification": "simplified",
    },
    "synchronous": {".rewriting.synchronous": "synchronous"},
    "tile_ops": {
        "tilecore.ir.elements": "counters load store",
        ".rewriting.loops": "serially without_fragment_views",
        _ADAPTERS: "expand product",
    },
    "uniformity": {"tilecore.analysis": "Uniformity leaves_loop"},
    "variables": {".canonical.lower_var_init": "LowerVarInit"},
    "vectorizing": {".transforms.vectorize": "Vectorize", ".analysis.addresses": "VECTOR_BITS"},
    "walking": {
        "tilecore.ir": "WARP",
        "tilecore.analysis": "Team=ThreadGroup is_collective orders_roles rewrite_at rewrite_within walk_at",
        _ADAPTERS: "Site Uses",
    },
}


class OldHomes:
    """Makes the old modules importable, by `import` and by `pickle`."""

    def find_spec(self, name: str, path: object, target: object = None) -> importlib.machinery.ModuleSpec | None:
        package, _, module = name.partition(".")
        loader: Any = self  # deriving from `importlib.abc.Loader` would cost every process 10 ms of imports
        is_old = package == "tilecore_passes" and module in _HOMES
        return importlib.machinery.ModuleSpec(name, loader) if is_old else None

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> None:
        """Leave it to Python."""

    def exec_module(self, module: types.ModuleType) -> None:
        names: dict[str, object] = {}
        for home, listed in _HOMES[module.__name__.partition(".")[2]].items():
            source = importlib.import_module(home, "tilecore_passes")
            names |= {name.partition("=")[0]: getattr(source, name.rpartition("=")[2]) for name in listed.split()}
        vars(module).update(names, __all__=sorted(names))
