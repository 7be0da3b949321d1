"""Which PTO headers will do, and the rules of Bisheng and of the chip that the header check stands in for."""

import re
import subprocess

import attrs
import numpy as np
import pytest
from ascend_kit import DEVICE, RECENT_DECLARATIONS, SIMULATION, agree, needs_clang, softmax
from fetch_headers import COMMITS, FOLDER

import tilecore
import tilecore.language as T
from tilecore import testing
from tilecore.options import CompileOptions
from tilecore.testing.programs import CASES
from tilecore_ascend.sim import runtime
from tilecore_ascend.sim.toolchain import HostCompiler
from tilecore_ascend.toolchains import headers
from tilecore_ascend.toolchains.header_check import CLANG, HeaderCheck

CHECK = {"tilecore.toolchain": "header-check"}
#: The forms that release 8.5.0 has.
OLD_DECLARATIONS = """
template <class Tile, class Address> void TASSIGN(Tile &, Address);
void TSEL(Tile &dst, Mask &mask, Tile &a, Tile &b, Events &...);
"""


@pytest.mark.parametrize(
    ("target", "configs", "declarations", "lacking"),
    [
        (DEVICE, {}, OLD_DECLARATIONS, "TASSIGN<Address> and TSEL with a scratch tile"),
        pytest.param(DEVICE, CHECK, RECENT_DECLARATIONS.replace("Tile &scratch, ", ""), "TSEL", marks=needs_clang),
        (SIMULATION, {}, RECENT_DECLARATIONS, "a simulation of TEXTRACT"),
    ],
)
def test_old_headers_are_refused_with_what_they_lack_and_what_would_do(toolkit, target, configs, declarations, lacking):
    toolkit.header.with_name("instructions.hpp").write_text(declarations)
    toolkit.header.with_name("cpu").mkdir()
    (toolkit.header.with_name("cpu") / "TExtract.hpp").write_text("assert(rows - idxRow == dst.GetValidRow());")
    with pytest.raises(tilecore.TileError, match=f"too old: they lack {lacking}.*PTO_INCLUDE_DIR.*19 March 2026"):
        tilecore.compile(softmax(), target=target, pass_configs=configs)


@needs_clang
@pytest.mark.parametrize("age", COMMITS)
def test_the_oldest_and_the_newest_headers_that_the_manual_claims(age, monkeypatch):
    if not (folder := FOLDER.with_name(COMMITS[age][:12])).is_dir():
        pytest.skip("needs `tests/ascend/fetch_headers.py CLONE`, with a clone of pto-isa")
    monkeypatch.setenv("PTO_INCLUDE_DIR", str(folder))
    for name in sorted(CASES.keys() - {"threads_and_shuffles"}):
        tilecore.compile(CASES[name]().func, target=DEVICE, pass_configs=CHECK)
    if age == "oldest":
        with pytest.raises(tilecore.TileError, match="too old"):
            tilecore.compile(softmax(), target=SIMULATION)
    else:
        assert testing.check_backend(SIMULATION) == ["threads_and_shuffles"]


@needs_clang
@pytest.mark.parametrize(
    ("function", "complaint"),
    [
        ("float tc_f(uint32_t x) { return x; }", "unsigned type or bool"),
        ("float tc_f(bool x) { return x; }", "unsigned type or bool"),
        ("namespace tc { uint8_t f(float x) { return x; } }", "unsigned type or bool"),
        ("float tc_f(bfloat16_t x) { return x; }", "a conversion of a bfloat16"),
        ("float tc_f(float x) { return x * 0.1; }", "double precision"),
    ],
)
def test_the_header_check_refuses_the_scalar_operations_that_bisheng_does(pto, function, complaint):
    source = tilecore.Source(f'#include "tilecore_pto.h"\n{function}\n')
    with pytest.raises(tilecore.TileError, match=f"Bisheng would refuse.*{complaint}"):
        HeaderCheck().build(source, CompileOptions(target=DEVICE).context())


def test_the_widest_unsigned_numbers_convert_exactly_through_signed_ones(pto):
    @T.prim_func
    def main(U: T.Tensor((8,), "uint64"), F: T.Tensor((8,), "float32"), Y: T.Tensor((4, 8), "uint64")):
        with T.Kernel(1):
            for i in T.serial(8):
                Y[0, i] = T.cast(T.cast(U[i], "float32"), "uint64")
                Y[1, i] = T.cast(F[i], "uint64")
                Y[2, i] = T.cast(F[i], "uint32")
                Y[3, i] = T.cast(T.cast(T.cast(F[i], "bool"), "float16"), "uint16")

    tie = 2**63 + 2**39  # halfway between two floats
    whole = np.array([0, 2**31, 2**63 - 1, 2**63, tie, tie + 1, tie + 2**40, 2**64 - 1], "uint64")
    agree(main, whole, np.array([-1, -0.0, 0.5, 3e9, 2.0**63, 1.5e19, 2.0**64, np.nan], "float32"))


@needs_clang
@pytest.mark.parametrize(
    ("core", "registers"), [("CUBE", {"l1_3d_size", "padding"}), ("VEC", {"vector_mask"})], ids=["cube", "vector"]
)
def test_each_core_alone_resets_the_registers_that_huaweis_own_start_up_does(pto, core, registers):
    """Bisheng compiles the text once for each kind of core, and the header check for both at once."""
    func, ctx = CASES["matmul_between_elementwise_steps"]().func, CompileOptions(target=DEVICE).context()
    text = tilecore.compile(func, target=DEVICE, pass_configs=CHECK).get_kernel_source()
    flags = [flag for flag in HeaderCheck().flags(ctx) if "__DAV_" not in flag or core in flag]
    command = [CLANG, *flags, f"-I{headers.OWN}", f"-I{headers.pto()}", "-include", "tilecore_stand_ins.h"]
    llvm_ir = subprocess.check_output(
        [*command, "-S", "-emit-llvm", "-xc++", "-", "-o", "-"], input=text, text=True, timeout=120
    )
    [start_up] = re.findall(r"^define [^@\n]*@_ZN2tc5begin.*?^}", llvm_ir, re.MULTILINE | re.DOTALL)
    assert set(re.findall(r"@set_(\w+)", start_up)) == {"ffts_base_addr", "atomic_none", "mask_norm", *registers}


@pytest.mark.parametrize(("target", "configs"), [(SIMULATION, {}), pytest.param(DEVICE, CHECK, marks=needs_clang)])
def test_the_hosts_compilers_get_the_preprocessors_flags_and_name_the_rest(pto, target, configs):
    flags = "-O3 -include no_such_file.h"
    with pytest.warns(UserWarning, match="no use for `-O3`"), pytest.raises(tilecore.TileError, match="no_such_file"):
        tilecore.compile(softmax(), target=target, pass_configs=configs, compile_flags=flags)


def test_the_simulation_builds_with_what_other_releases_define_and_include(pto):
    """Those of August 2026 name the events, and some of May use `std::format_to`."""
    text = "".join(f"#define EVENT_ID{event} {event}\n" for event in range(1, 8))
    text += '#include <format>\nusing std::format_to;\n#include "tilecore_pto.h"\n'
    includes = [f"-I{folder}" for folder in (headers.OWN / "standard", headers.OWN, headers.pto())]
    command = ["c++", "-std=c++2b", "-D__CPU_SIM", "-w", "-fsyntax-only", *includes, "-xc++", "-"]
    subprocess.run(command, input=text, text=True, check=True, timeout=120)


def test_no_block_is_left_out_where_a_launch_has_one_vector_core_to_a_block(pto):
    """So it has under `--cce-aicore-arch=dav-c220-vec`."""
    kernel, x = tilecore.compile(softmax(), -1, SIMULATION), np.zeros((8, 512), "float32")
    source = kernel.artifact.source
    text = source.text.replace("tc::on_vector()", "tc::sim::core == 1").replace("get_subblockdim()", "1")
    binary = HostCompiler().build(attrs.evolve(source, text=text), kernel.recipe.ctx)
    assert (runtime.load(attrs.evolve(kernel.artifact, binary=binary))(x) == 1 / 512).all()


def test_headers_of_an_unknown_form_are_left_to_the_compiler(toolkit):
    for path in toolkit.header.parent.glob("*.hpp"):
        path.write_text("")
    assert tilecore.compile(softmax(), target=DEVICE).binary
