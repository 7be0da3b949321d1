"""The keys of `pass_configs` that TileLang has or had. One that no plugin declares is accepted and has no effect."""

import enum


class PassConfigKey(enum.StrEnum):
    """A member's value is "tl." and the rest of its name in lower case, unless it is given."""

    @staticmethod
    def _generate_next_value_(name: str, start: int, count: int, last_values: list[str]) -> str:
        return name.lower().replace("_", ".", 1)

    CUDA_KERNELS_OUTPUT_DIR = enum.auto()
    TIR_ADD_LOWER_PASS = enum.auto()
    TIR_DISABLE_STORAGE_REWRITE = enum.auto()
    TIR_DISABLE_VECTORIZE = enum.auto()
    TIR_ENABLE_DEBUG = enum.auto()
    TIR_MERGE_STATIC_SMEM = enum.auto()
    TIR_NOALIAS = enum.auto()
    TIR_USE_ASYNC_COPY = enum.auto()
    TL_AST_PRINT_ENABLE = enum.auto()
    TL_CONFIG_INDEX_BITWIDTH = enum.auto()
    TL_CPU_ARCH = enum.auto()
    TL_DEBUG_MERGE_SHARED_MEMORY_ALLOCATIONS = enum.auto()
    TL_DEBUG_THREAD_STORAGE_SYNC_SUMMARY = enum.auto()
    TL_DEVICE_COMPILE_FLAGS = enum.auto()
    TL_DISABLE_2CTA_TCGEN5MMA = enum.auto()
    TL_DISABLE_BUFFER_INIT_CHECK = enum.auto()
    TL_DISABLE_DATA_RACE_CHECK = enum.auto()
    TL_DISABLE_DYNAMIC_TAIL_SPLIT = enum.auto()
    TL_DISABLE_FAST_MATH = enum.auto()
    TL_DISABLE_GEMM_ACCUM_INIT_CHECK = enum.auto()
    TL_DISABLE_LOOP_UNSWITCHING = enum.auto()
    TL_DISABLE_LOWER_LDGSTG_PREDICATED = enum.auto()
    TL_DISABLE_MERGE_SHARED_MEMORY_ALLOCATIONS = enum.auto()
    TL_DISABLE_OUT_OF_BOUND_WARNING = enum.auto()
    TL_DISABLE_PRELOWER_SEMANTIC_CHECK = enum.auto()
    TL_DISABLE_RDC = enum.auto()
    TL_DISABLE_SHARED_MEMORY_REUSE = enum.auto()
    TL_DISABLE_SHUFFLE_ELECT = enum.auto()
    TL_DISABLE_THREAD_STORAGE_SYNC = enum.auto()
    TL_DISABLE_TMA_LOWER = enum.auto()
    TL_DISABLE_TMEM_INJECTION = enum.auto()
    TL_DISABLE_UTCMMA = enum.auto()
    TL_DISABLE_VECTORIZE_256 = enum.auto()
    TL_DISABLE_WARP_SPECIALIZED = enum.auto()
    TL_DISABLE_WGMMA = enum.auto()
    TL_DYNAMIC_ALIGNMENT = enum.auto()
    TL_EMIT_LINE_DIRECTIVES = enum.auto()
    TL_EMIT_NAMED_SMEM_POINTERS = enum.auto()
    TL_ENABLE_AGGRESSIVE_AUTO_SCHEDULE = enum.auto()
    TL_ENABLE_AGGRESSIVE_SHARED_MEMORY_MERGE = enum.auto()
    TL_ENABLE_ASYNC_COPY = enum.auto()
    TL_ENABLE_AUTO_SCHEDULE = enum.auto()
    TL_ENABLE_DUMP_IR = enum.auto()
    TL_ENABLE_FAST_MATH = enum.auto()
    TL_ENABLE_LAYOUT_VISUAL = enum.auto()
    TL_ENABLE_LAYOUT_VISUALIZATION = enum.auto()
    TL_ENABLE_LICM = enum.auto()
    TL_ENABLE_LOOP_INVARIANT_CODE_MOTION = enum.auto()
    TL_ENABLE_LOWER_LDGSTG = enum.auto()
    TL_ENABLE_LOWER_LDGSTG_PREDICATED = enum.auto()
    TL_ENABLE_PTXAS_VERBOSE_OUTPUT = enum.auto()
    TL_ENABLE_REDUCER_PLAN_VERBOSE = enum.auto()
    TL_ENABLE_VECTORIZE_PLANNER_VERBOSE = enum.auto()
    TL_FORCE_LET_INLINE = enum.auto()
    TL_IF_STMT_BINDING_INLINE_REPLAYABLE_BINDS = enum.auto()
    TL_LAYOUT_COST_MODEL = enum.auto()
    TL_LAYOUT_COST_MODEL_VERIFY = enum.auto()
    TL_LAYOUT_VISUALIZATION_ENABLE = enum.auto()
    TL_LAYOUT_VISUALIZATION_FORMATS = enum.auto()
    TL_LOOP_UNSWITCHING_ALLOW_NON_TRIVIAL_ELSE = enum.auto()
    TL_OUTLINE_WARP_SPEC_BRANCHES = enum.auto()
    TL_PASS_PROFILE = enum.auto()
    TL_PASS_PROFILE_THRESHOLD_MS = enum.auto()
    TL_PIPELINE_COPY_STRATEGY = enum.auto()
    TL_PRINT_DEVICE_COMPILE_COMMAND = enum.auto()
    TL_PRINT_PIPELINE_DAG = enum.auto()
    TL_PTXAS_REGISTER_USAGE_LEVEL = enum.auto()
    TL_REDUCER_FORCE_BASELINE = enum.auto()
    TL_REDUCE_MAXMIN_NAN_PROPAGATE = enum.auto()
    TL_STORAGE_REWRITE_DETECT_INPLACE = enum.auto()
    TL_TILESIGHT_ENABLE = enum.auto()

    TIR_DISABLE_CSE = "tir.disable_cse_tir"
    TIR_ENABLE_EQUIV_TERMS_IN_CSE = "tir.enable_equiv_terms_in_cse_tir"
    TIR_SIMPLIFY = "tir.Simplify"
    TL_DISABLE_SAFE_MEMORY_ACCESS = "tl.disable_safe_memory_legalize"
    TL_DUMP_IR_DIR = "tl.dump_ir_path"
    TL_LICM = "tl.LoopInvariantCodeMotion"
    TL_LICM_MIN_COMPLEXITY_FOR_CSE = "min_complexity_for_cse"
    TL_LICM_MIN_COMPLEXITY_FOR_LICM = "min_complexity_for_licm"
    TL_LICM_MIN_OCCURRENCES_FOR_CSE = "min_occurrences_for_cse"
    TL_SIMPLIFY = "tl.Simplify"
    TL_SIMPLIFY_APPLY_CONSTRAINTS_TO_BOOLEAN_BRANCHES = "apply_constraints_to_boolean_branches"
    TL_SIMPLIFY_CONVERT_BOOLEAN_TO_AND_OF_ORS = "convert_boolean_to_and_of_ors"
    TL_SIMPLIFY_ENABLE_LET_INLINE = "enable_simplify_let_inline"
    TL_SIMPLIFY_PROPAGATE_KNOWNS_TO_PROVE_CONDITIONAL = "propagate_knowns_to_prove_conditional"
    TL_SIMPLIFY_PROPAGATE_KNOWNS_TO_SIMPLIFY_EXPRESSIONS = "propagate_knowns_to_simplify_expressions"
    TL_SIMPLIFY_TRANSITIVELY_PROVE_INEQUALITIES = "transitively_prove_inequalities"
    TL_UNROLL_LOOP = "tl.UnrollLoop"
