"""Each mistake is a TileError that says what is wrong and quotes the line."""

import pytest
from tracing import around, refused

import tilecore
import tilecore.language as T
from tilecore.errors import UnsupportedError


def shared(*shape, dtype="float16"):
    return T.alloc_shared(shape, dtype)


def fragment(*shape):
    return T.alloc_fragment(shape, "float32")


MISTAKES = {
    "has 1 axes, but is indexed by 2": lambda X: X[0, 0],
    "must be an integer": lambda X: X[0.5],
    "outside a slice of `X`": lambda X: X[2:4][2],
    "cannot iterate": lambda X: list(X),
    "use `//`": lambda X: X[0] / X[1],
    "`%` needs integers": lambda X: T.float32(X[0]) % 2,
    "division by zero": lambda X: X[0] // 0,
    "use T.min, T.max": lambda X: max(X[0], 1),
    "a Python number is needed": lambda X: [1, 2][X[0]],
    "did you mean float16": lambda X: shared(4, dtype="flaot16"),
    "Did you mean 'alloc_shared'": lambda X: T.aloc_shared,
    "NameError": lambda X: missing,  # noqa: F821
    "unexpected keyword argument 'transposed'": lambda X: T.gemm(X, X, X, transposed=True),
    "must be known when the kernel is compiled": lambda X: shared(X[0]),
    "must be positive": lambda X: shared(0),
    "holds at most": lambda X: shared(1 << 20, 1 << 20),
    "whole buffers need equal shapes": lambda X: T.copy(shared(4, 4), shared(4, 8)),
    "the source is larger": lambda X: T.copy(X[0:8], shared(4)),
    "whose extent is 4": lambda X: T.clear(shared(4)[2:6]),
    r"cannot multiply .*16 x 32.* by .*16 x 16": lambda X: T.gemm(shared(16, 32), shared(16, 16), fragment(16, 16)),
    "copy `X` to one first": lambda X: T.reduce_sum(X, fragment(1)),
    "does not give": lambda X: T.reduce_max(fragment(4, 8), fragment(8), dim=1),
    "`dim` is 2": lambda X: T.cumsum(fragment(4, 8), dim=2),
    "not the size of": lambda X: T.reshape(shared(4, 4), (3, 5)),
    "cannot reinterpret": lambda X: T.reinterpret(X[0], "float16"),
    "one initial value": lambda X: T.alloc_var("int32", 1, init=2),
    "use T.alloc_shared": lambda X: T.alloc_var("int32", scope="shared"),
    "step cannot be zero": lambda X: T.serial(0, 4, 0),
    "mark that with @T.macro": lambda X: list(T.Parallel(4)),
    "power of two": lambda X: T.shfl_xor(X[0], 1, width=3),
    "multiple of 32": lambda X: T.sync_threads(1, 40),
    "needs a single element": lambda X: T.atomic_add(X, shared(8, dtype="int32"), return_prev=True),
    "T.alloc_reducer": lambda X: T.finalize_reducer(fragment(4)),
    "call T.rng_init": lambda X: T.rng_rand(),
    "only the rounding mode 'rn'": lambda X: T.ieee_add(X[0], 1.0, "rd"),
    "at most 1024 threads": lambda X: T.Kernel(1, threads=2048),
    "block does not have": lambda X: T.annotate_layout({fragment(8): T.Fragment((8,), lambda i: (i + 1, 0))}),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_in_a_call(message):
    def body(X, Y):
        Y[0] = 1
        MISTAKES[message](X)  # here

    with refused(message):
        around(body)


def tile_operation_in_a_parallel_loop(X, Y):
    a, c = shared(16, 16), fragment(16, 16)
    for _ in T.Parallel(4):
        T.gemm(a, a, c)  # here


def break_from_a_parallel_loop(X, Y):
    for i in T.Parallel(8):
        if X[i]:
            break  # here


def return_under_a_branch(X, Y):
    if X[0]:
        return 1  # here
    return 2


def raise_under_a_branch(X, Y):
    if X[0]:
        raise ValueError  # here


def else_on_a_run_time_for(X, Y):
    for i in T.serial(X[0]):  # here
        Y[i] = 1
    else:
        Y[0] = 2


def else_on_a_run_time_while(X, Y):
    while Y[0] < X[0]:  # here
        Y[0] += 1
    else:
        Y[1] = 2


def reducer_read_too_early(X, Y):
    total = T.alloc_reducer(1, "int32")
    T.clear(total)
    Y[0] = total[0]  # here


def reducer_given_another_operation(X, Y):
    total = T.alloc_reducer(1, "int32")
    T.clear(total)
    for i in T.Parallel(8):
        total[0] *= X[i]  # here


def launch_within_a_launch(X, Y):
    with T.Kernel(1):  # here
        pass


def endless_recursion(X, Y):
    T.macro(endless_recursion)(X, Y)  # here


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (tile_operation_in_a_parallel_loop, "cannot stand in T.Parallel"),
        (break_from_a_parallel_loop, "`break` cannot leave"),
        (return_under_a_branch, "cannot return from inside"),
        (raise_under_a_branch, "T.device_assert"),
        (else_on_a_run_time_for, "cannot have an `else`"),
        (else_on_a_run_time_while, "cannot have an `else`"),
        (reducer_read_too_early, "before T.finalize_reducer"),
        (reducer_given_another_operation, "its own 'add'"),
        (launch_within_a_launch, "inside another"),
        (endless_recursion, "more than 64 deep"),
    ],
)
def test_a_statement_in_the_wrong_place(body, message):
    with refused(message):
        around(body)


def test_a_tile_does_not_outlive_its_launch():
    with refused("has ended"):

        @T.prim_func
        def main(Y: T.Tensor(4, "float16")):
            with T.Kernel(1):
                tile = shared(4)
            with T.Kernel(1):
                T.copy(tile, Y)  # here


def test_a_parameter_is_blamed_at_its_own_line():
    with refused("annotate the parameter `count`"):

        @T.prim_func
        def main(
            Y: T.Tensor(4),
            count,  # here
        ):
            pass


def test_a_grid_cannot_depend_on_a_tensor():
    with refused("not on what a kernel reads"):

        @T.prim_func
        def main(Count: T.Tensor(1, "int32")):
            with T.Kernel(Count[0]):  # here
                pass


def test_the_language_outside_a_kernel_says_where_it_belongs():
    with pytest.raises(tilecore.TileError, match="only while a kernel is traced"):
        T.alloc_shared(4, "int32")


def mbarrier(X, Y):
    T.barrier_arrive(T.alloc_barrier(32))  # here


def grid_barrier(X, Y):
    T.sync_grid()  # here


def external_call(X, Y):
    Y[0] = T.call_extern("int32", "lookup", X[0])  # here


@pytest.mark.parametrize(
    ("body", "target", "construct"),
    [
        (mbarrier, "cpu", "Barrier"),
        (mbarrier, "interp", "Barrier"),
        (grid_barrier, "cpu", "GridSync"),
        (grid_barrier, "interp", "GridSync"),
        (external_call, "interp", "call_extern"),
        (external_call, "cuda-sim:sm_90a", "call_extern"),
    ],
)
def test_what_a_target_cannot_do_names_the_construct_the_line_and_the_target(body, target, construct):
    with refused(construct, UnsupportedError) as caught:
        tilecore.compile(around(body, threads=32), target=target)
    assert target.partition(":")[0] in caught.value.message


@pytest.mark.parametrize("target", ["interp", "cpu", "cuda-sim:sm_90a"])
def test_cuda_source_is_refused_where_it_cannot_run(target):
    @T.prim_func
    def main(Y: T.Tensor(1, "int32")):
        with T.Kernel(1, prelude="#define ONE 1"):  # here
            Y[0] = 1

    with refused("prelude", UnsupportedError) as caught:
        tilecore.compile(main, target=target)
    assert target.partition(":")[0] in caught.value.message
