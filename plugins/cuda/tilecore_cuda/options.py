"""The keys of `pass_configs` that the CUDA passes, generator and toolchains read."""

from tilecore.context import Option

NO_WGMMA = Option("tl.disable_wgmma", False, "Multiply with `mma.sync`, even on Hopper.")
NO_BULK = Option("tl.disable_tma_lower", False, "Use TMA only where the program asks for it by name.")
NO_PRODUCER = Option("tl.disable_warp_specialized", False, "Add no warps that load tiles for the others.")
NO_STAGING = Option("tilecore.cuda.disable_staged_stores", False, "Store accumulators to tensors as written.")
NO_LATE_STORES = Option("tilecore.cuda.disable_late_stores", False, "Store each tile before beginning the next.")
NO_PERSISTENCE = Option("tilecore.cuda.disable_persistent", False, "Start one block for each of the grid's.")
NO_REORDERING = Option("tilecore.cuda.disable_block_order", False, "Start blocks in the grid's own order.")
NO_MULTICAST = Option("tilecore.cuda.disable_multicast", False, "Never pair blocks to share their loads.")
NO_OVERLAP = Option("tilecore.cuda.disable_overlap", False, "Wait for each GEMM where it is written.")
NO_TURNS = Option("tilecore.cuda.disable_ping_pong", False, "Let warpgroups start GEMMs without taking turns.")
NO_WIDENING = Option("tilecore.cuda.disable_widening", False, "Keep a block's threads even if its fragments spill.")
NO_QUEUE = Option("tilecore.cuda.disable_tile_queue", False, "Leave blocks of unequal length to the hardware.")
NO_PREFETCH = Option("tilecore.cuda.disable_prefetch", False, "Never fetch a loop's next rows into the L2 cache.")
NO_REGROUPING = Option("tilecore.cuda.disable_regrouping", False, "Keep the program's tiles and steps along K.")
NO_MORE_STAGES = Option("tilecore.cuda.disable_more_stages", False, "Give no loop more stages than it asks for.")
NO_STAGED_INPUTS = Option("tilecore.cuda.disable_staged_inputs", False, "Read an epilogue's inputs as written.")
NO_ORIENTING = Option("tilecore.cuda.disable_orienting", False, "Never transpose an operand to suit `wgmma`.")
NO_IF_CONVERSION = Option("tilecore.cuda.disable_if_conversion", False, "Keep the branches of loops that load.")
NO_BYPASS = Option("tilecore.cuda.disable_bypass", False, "Keep shared tiles that only pass data on to registers.")
SPLIT_K = Option(
    "tilecore.cuda.split_k", 0, "Into how many parts to split the last wave's loops over K: 1 for none, 0 to choose."
)
MULTIPROCESSORS = Option("tilecore.cuda.multiprocessors", 132, "How many multiprocessors to plan for.")
BINARY_ARCH = Option(
    "tilecore.cuda.binary_arch", "", "Build the target's code for this architecture, to try it on another GPU."
)
WATCHDOG = Option("tilecore.cuda.watchdog", False, "Make a wait at an mbarrier trap after some seconds, not hang.")
REGISTER_USAGE_LEVEL = Option(
    "tl.ptxas_register_usage_level", 5, "From 0 to 10: how freely ptxas spends registers on optimisation."
)

ALL = (
    NO_WGMMA,
    NO_BULK,
    NO_PRODUCER,
    NO_STAGING,
    NO_LATE_STORES,
    NO_PERSISTENCE,
    NO_REORDERING,
    NO_MULTICAST,
    NO_OVERLAP,
    NO_TURNS,
    NO_WIDENING,
    NO_QUEUE,
    NO_PREFETCH,
    NO_REGROUPING,
    NO_MORE_STAGES,
    NO_STAGED_INPUTS,
    NO_ORIENTING,
    NO_BYPASS,
    NO_IF_CONVERSION,
    SPLIT_K,
    MULTIPROCESSORS,
    BINARY_ARCH,
    WATCHDOG,
    REGISTER_USAGE_LEVEL,
)
