"""balance-registers: the producer gives up the registers that it does not need, and the rest take them."""

import math

import pytest
from gemm_programs import matmul
from pass_kit import after

from tilecore import ir
from tilecore_cuda import isa


@pytest.mark.parametrize(("tile", "threads"), [((64, 128), 128), ((128, 256), 256), ((192, 128), 384)])
def test_the_shares_hold_the_accumulator_and_fit_in_what_the_block_starts_with(tile, threads):
    result = after("balance-registers", matmul(*tile, tile=(*tile, 64), threads=threads, stages=4))
    given_up, taken = (role.body[0] for role in result.launch.body if isinstance(role, ir.Threads))
    assert (given_up.increase, taken.increase) == (False, True)
    at_launch = 65536 // result.launch.min_blocks // result.launch.threads // 8 * 8
    assert 24 <= given_up.count <= at_launch < taken.count and taken.count > math.prod(tile) // threads
    assert 128 * given_up.count + threads * taken.count <= at_launch * result.launch.threads


def test_part_of_a_warpgroup_cannot_change_its_registers():
    result = after("balance-registers", matmul(96, 128, tile=(96, 128, 64), threads=192))
    assert result.find(ir.Produce) and not result.find(isa.SetMaxRegisters)


def test_a_block_with_no_producer_is_left():
    assert not after("balance-registers", matmul(stages=0)).changed


def test_consumer_blackwell_gives_its_consumers_the_registers_too():
    result = after("balance-registers", matmul(128, 256, tile=(128, 256, 32), threads=256), target="cuda:sm_120")
    assert [stmt.increase for stmt in result.find(isa.SetMaxRegisters)] == [False, True]
