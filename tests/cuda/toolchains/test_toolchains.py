"""NVRTC and nvcc: flags, figures, headers, linking and reproducibility. No GPU is needed."""

import re
import shutil

import llvmlite.binding as llvm
import pytest

from tilecore.backend import Source
from tilecore.context import Library, PassContext, Target
from tilecore.errors import TileError
from tilecore.ir import FrozenMap, build
from tilecore_cuda.plan import LaunchPlan
from tilecore_cuda.toolchains import Nvcc, Nvrtc, cache_key, nvrtc_calls, toolkit
from tilecore_cuda.toolchains.compiler import Form, Output, Unit, binary_of

needs_toolkit = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs the CUDA toolkit")
each_toolchain = pytest.mark.parametrize(
    "toolchain", [Nvrtc(), pytest.param(Nvcc(), marks=needs_toolkit)], ids=lambda toolchain: toolchain.name
)

PLAIN = Source('extern "C" __global__ void k(float *a) { a[0] = a[1] / a[2]; }')
CALLER = Source("""extern "C" __device__ float bump(float);
extern "C" __global__ void k(float *a) { a[0] = bump(a[0]); }""")
BUMP_CU = 'extern "C" __device__ float bump(float x) { return x + 1; }'
BUMP_LL = "define float @bump(float %x) {\n  %y = fadd float %x, 1.0\n  ret float %y\n}\n"
KINDS = ["cu", "ll", "bc", "ptx", "ltoir"]


def context(*flags, libraries=(), **options):
    files = tuple(Library(str(path), path.read_bytes()) for path in sorted(libraries))
    named = FrozenMap({f"tl.{name}": value for name, value in options.items()})
    return PassContext(Target("cuda", "sm_90a"), named, flags, files)


def write(path, contents):
    path.write_bytes(contents.encode() if isinstance(contents, str) else contents)
    return path


def bump(folder, kind, stem="bump"):
    if kind in ("ptx", "ltoir"):
        contents = nvrtc_calls.compile_unit(["-arch=sm_90a"], Unit("bump.cu", BUMP_CU), Form[kind.upper()]).contents
    else:
        contents = {"cu": BUMP_CU, "ll": BUMP_LL, "bc": llvm.parse_assembly(BUMP_LL).as_bitcode()}[kind]
    return write(folder / f"{stem}.{kind}", contents)


@each_toolchain
def test_the_flags_of_published_programs_compile(toolchain):
    flags = ["-O3", "-Wno-deprecated-declarations", "-U__CUDA_NO_HALF_OPERATORS__", "--expt-relaxed-constexpr"]
    flags += ["--expt-extended-lambda", "--ptxas-options=-v,--register-usage-level=10", "-D", "A=1", "-DB=2", "-DC"]
    flags += ["-Xcompiler", "-fPIC", "-gencode", "arch=compute_80,code=sm_80", "-std=c++20", "-use_fast_math"]
    ctx = context(*flags, enable_fast_math=True, ptxas_register_usage_level=3)
    source = Source(f"static_assert(A + B + C == 4 && __cplusplus > 201703 && __CUDA_ARCH__ == 900);\n{PLAIN.text}")
    assert toolchain.build(source, ctx).contents.startswith(b"\x7fELF")
    given = toolchain.flags(ctx)
    assert given.count("--use_fast_math") == given.count("--ptxas-options=-v") == 1
    assert [flag for flag in given if "usage-level" in flag] == ["--ptxas-options=--register-usage-level=10"]


@pytest.mark.parametrize(("flag", "word"), [("--no-such-flag", "no-such-flag"), ("-I", "-I")])
def test_a_bad_flag_is_named(flag, word):
    with pytest.raises(TileError, match=word):
        Nvrtc().build(PLAIN, context(flag))


def test_only_the_flag_for_fast_math_reaches_source_that_a_program_brings():
    exact, asked, flagged = context(), context(enable_fast_math=True), context("--use_fast_math")
    assert Nvrtc().build(PLAIN, exact) == Nvrtc().build(PLAIN, asked) != Nvrtc().build(PLAIN, flagged)


def test_registers_and_spills_are_reported():
    hungry = Source("""extern "C" __global__ void k(volatile float *a) {
        float r[64];
        _Pragma("unroll") for (int i = 0; i < 64; i++) r[i] = a[i];
        _Pragma("unroll") for (int i = 0; i < 64; i++) a[i] = r[63 - i];
    }""")
    roomy, tight = (Nvrtc().build(hungry, context(*flags)).resources for flags in ((), ("-maxrregcount", "32")))
    assert roomy["registers"] > 64 and roomy["spill_store_bytes"] == 0
    assert tight["registers"] == 32 and tight["spill_store_bytes"] > 0


@pytest.mark.parametrize(
    ("threads", "shared", "registers", "blocks"),
    [(384, 200_000, 168, 1), (128, 0, 32, 16), (128, 0, 65, 7), (32, 0, 16, 32), (128, 48 << 10, 32, 4)],
)
def test_occupancy_is_the_tightest_of_the_limits(threads, shared, registers, blocks):
    plan = LaunchPlan("k", (), (), threads, shared, build.TRUE)
    cubin = Nvrtc().build(PLAIN, context()).contents
    binary = binary_of(Output(cubin, f"Used {registers} registers"), Source("", (plan,)), "sm_90a")
    assert binary.resources["blocks_per_multiprocessor"] == blocks


@each_toolchain
@pytest.mark.parametrize("linked", [False, True])
def test_a_build_does_not_depend_on_the_working_folder(toolchain, linked, tmp_path, monkeypatch):
    source = Source(f"static __device__ int hidden;\n{(CALLER if linked else PLAIN).text}")
    ctx = context(libraries=[bump(tmp_path, "cu")] if linked else [])
    first = toolchain.build(source, ctx)
    monkeypatch.chdir(tmp_path)
    assert toolchain.build(source, ctx) == first


@each_toolchain
def test_the_identity_is_the_exact_build_without_a_path(toolchain):
    [text] = toolchain.identity().values()
    assert re.search(r"1[23]\.\d+.*[Bb]uild", text) and "/usr" not in text and "site-packages" not in text


def test_source_may_include_cuda_and_c_headers():
    includes = "".join(f"#include <{name}>\n" for name in ("stdint.h", "cstdint", "cuda_bf16.h", "math.h"))
    body = 'extern "C" __global__ void k(__nv_bfloat16 *a, std::uint32_t n) { a[n] = __float2bfloat16(INFINITY); }'
    assert Nvrtc().build(Source(includes + body), context()).resources["registers"] > 0


def test_a_missing_header_says_where_headers_come_from():
    with pytest.raises(TileError, match=r"(?s)absent\.h.*-I in compile_flags"):
        Nvrtc().build(Source("#include <absent.h>"), context())


def test_an_edited_header_changes_the_key(tmp_path):
    (tmp_path / "inc").mkdir()
    beside, searched = write(tmp_path / "beside.h", "#define A 1"), write(tmp_path / "inc/far.h", "#define B 1")
    library = write(tmp_path / "lib.cu", f'#include "beside.h"\n#include <far.h>\nstatic_assert(A == B);\n{BUMP_CU}')
    ctx = context("-I", str(tmp_path / "inc"), libraries=[library])
    Nvrtc().build(CALLER, ctx)
    keys = [cache_key(ctx)["headers"]]
    for header in (beside, searched):
        write(header, "// edited")
        keys.append(cache_key(ctx)["headers"])
    assert len(set(keys)) == 3 and cache_key(context()) == {}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_library_links(kind, tmp_path):
    binary = Nvrtc().build(CALLER, context(libraries=[bump(tmp_path, kind)]))
    assert binary.contents.startswith(b"\x7fELF") and binary.resources["registers"] > 0


def test_libraries_of_different_kinds_call_each_other(tmp_path):
    outer = (
        "declare float @inner(float)\ndefine float @bump(float %x) {\n%y = call float @inner(float %x)\nret float %y }"
    )
    files = [write(tmp_path / "a.ll", outer), write(tmp_path / "b.cu", BUMP_CU.replace("bump", "inner"))]
    assert b".text.inner" in Nvrtc().build(CALLER, context(libraries=files)).contents


@pytest.mark.parametrize("kinds", ["cu cu", "ll ptx", "cu ptx", "ltoir ptx", "ltoir ltoir", "bc ltoir"])
def test_a_symbol_defined_twice_names_both_files(kinds, tmp_path):
    files = [bump(tmp_path, kind, stem) for kind, stem in zip(kinds.split(), ("one", "two"), strict=True)]
    with pytest.raises(TileError, match=r"bump is defined more than once: in \S+one\.\w+ and in \S+two\.\w+$"):
        Nvrtc().build(CALLER, context(libraries=files))


@pytest.mark.parametrize("kind", ["cu", "ptx", None])
def test_a_symbol_never_defined_names_the_files_searched(kind, tmp_path):
    if kind == "ptx" and toolkit.nvrtc().major == 12:
        pytest.skip("nvJitLink 12.6 leaves the symbol out of its log")
    files = [bump(tmp_path, kind, "other")] if kind else []
    with pytest.raises(TileError, match=f"absent is called.*{'other' if kind else 'link_libraries'}"):
        Nvrtc().build(Source(CALLER.text.replace("bump", "absent")), context(libraries=files))


@pytest.mark.parametrize("kind", [*KINDS, "so"])
def test_a_damaged_library_is_named(kind, tmp_path):
    with pytest.raises(TileError, match=f"broken.{kind}"):
        Nvrtc().build(CALLER, context(libraries=[write(tmp_path / f"broken.{kind}", b"not \xff a library")]))


def test_llvm_code_that_a_gpu_cannot_run_is_an_error_and_not_an_exit(tmp_path):
    text = BUMP_LL.replace("fadd float %x, 1.0", "call float @llvm.exp.f32(float %x)")
    with pytest.raises(TileError, match=r"host\.ll"):
        Nvrtc().build(CALLER, context(libraries=[write(tmp_path / "host.ll", text)]))
