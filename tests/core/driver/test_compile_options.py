import concurrent.futures
import sys

import numpy as np
import pytest
import toy

import tilecore
import tilecore.language as T
from tilecore import PassConfigKey as Key
from tilecore.context import FAST_MATH
from tilecore.options import CompileOptions
from tilecore_native.calling import CALLS_BEFORE_NATIVE

pytestmark = pytest.mark.usefixtures("site")


def context(**options):
    return CompileOptions(target="toy", **options).context()


def test_options_are_copied_where_they_enter():
    configs, flags, target = {Key.TL_DEVICE_COMPILE_FLAGS: ["-DA"], "toy.level": 1}, ["-DB"], {"kind": "toy"}
    options = CompileOptions([0], target, configs, flags)
    configs[Key.TL_DEVICE_COMPILE_FLAGS].append("-DLATE"), flags.clear(), configs.clear(), target.clear()
    assert (options.context().flags, options.context()[toy.LEVEL]) == (("-DA", "-DB"), 1)
    assert options in {options}


def test_concurrent_compiles_keep_their_own_options():
    shared = {Key.TL_DEVICE_COMPILE_FLAGS: ["-DALL"]}

    def build(level):
        kernel = tilecore.compile(toy.fill(), None, "toy", shared | {"toy.level": level}, [f"-D{level}"])
        return kernel.report.flags, kernel.get_kernel_source().splitlines()[0]

    levels = list(range(8)) * 4
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert list(pool.map(build, levels)) == [(("-DALL", f"-D{level}"), f"level {level}") for level in levels]
    assert shared == {Key.TL_DEVICE_COMPILE_FLAGS: ["-DALL"]}


def test_flags_are_split_into_words_and_otherwise_left_alone():
    flags = ["-Xptxas -v", "-Xptxas", "-O3", '-DNAME="x"']
    assert context(compile_flags=flags).flags == ("-Xptxas", "-v", "-Xptxas", "-O3", '-DNAME="x"')
    assert context(compile_flags="-I'a b' -O2").flags == ("-Ia b", "-O2")


def test_every_key_of_tilelang_is_accepted():
    values = {Key.TL_DEVICE_COMPILE_FLAGS: ["-O3"], Key.TL_PTXAS_REGISTER_USAGE_LEVEL: 5, Key.TL_SIMPLIFY: {"x": 1}}
    ctx = context(pass_configs=dict.fromkeys(Key, False) | values | {"tirx.noalias": True})
    assert ctx.flags == ("-O3",) and not ctx[FAST_MATH]


def test_only_values_that_differ_from_the_default_are_kept():
    assert context(pass_configs={"toy.level": 0, Key.TL_ENABLE_FAST_MATH: None, Key.TL_PASS_PROFILE: 1}) == context()
    assert context(pass_configs={Key.TL_ENABLE_FAST_MATH: 1})[FAST_MATH] is True
    assert not context(pass_configs={Key.TL_ENABLE_FAST_MATH: True, Key.TL_DISABLE_FAST_MATH: True})[FAST_MATH]


def test_libraries_are_distinct_and_sorted(tmp_path, monkeypatch):
    for name, text in {"b.ll": "b", "a.ll": "a"}.items():
        (tmp_path / name).write_text(text)
    (tmp_path / "link.ll").symlink_to("a.ll")
    monkeypatch.chdir(tmp_path)
    libraries = context(link_libraries=["link.ll", "b.ll", tmp_path / "a.ll", "./b.ll"]).libraries
    assert [(one.path, one.contents) for one in libraries] == [(f"{tmp_path}/a.ll", b"a"), (f"{tmp_path}/b.ll", b"b")]


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"pass_configs": {"toy.levle": 1}}, "Did you mean 'toy.level'"),
        ({"pass_configs": {"tl.disable_wgma": 1}}, "Did you mean 'tl.disable_wgmma'"),
        ({"pass_configs": {"toy.level": "1"}}, "of type int, not '1'"),
        ({"pass_configs": {"toy.level": True}}, "of type int, not True"),
        ({"pass_configs": {Key.TL_ENABLE_FAST_MATH: "no"}}, "of type bool"),
        ({"pass_configs": ["toy.level"]}, "must map keys"),
        ({"pass_configs": {"tilecore.toolchain": "gcc"}}, "no toolchain 'gcc'. Its toolchains: echo"),
        ({"compile_flags": {"-O3", "-g"}}, "a list of strings"),
        ({"compile_flags": "-D 'open"}, "cannot split"),
        ({"link_libraries": ["/nowhere/a.bc"]}, "cannot read /nowhere/a.bc"),
        ({"link_libraries": [3]}, "collection of paths"),
        ({"out_idx": 1}, "has 1 parameters"),
        ({"out_idx": [0, -1]}, "twice"),
        ({"out_idx": "last"}, "must be an integer"),
        ({"func": print}, "@T.prim_func"),
    ],
)
def test_a_wrong_option_is_refused(options, advice):
    with pytest.raises(tilecore.TileError, match=advice):
        tilecore.compile(**{"func": toy.fill(), "target": "toy"} | options)


def test_a_loaded_kernel_is_called_with_no_python_frame():
    """The test of whether torch has to see the call is in the native launcher too."""

    @T.prim_func
    def fill(X: T.Tensor((4,), "int32"), value: T.int32):
        with T.Kernel(1):
            T.fill(X, value)

    kernel, x, frames = tilecore.compile(fill, target="cpu"), np.zeros(4, "int32"), []
    for _ in range(CALLS_BEFORE_NATIVE):
        kernel(x, 1)
    sys.setprofile(lambda frame, event, _: event == "call" and frames.append(frame.f_code.co_name))
    try:
        kernel(x, 3)
    finally:
        sys.setprofile(None)
    assert (x.tolist(), frames) == ([3] * 4, [])
