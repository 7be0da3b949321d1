import importlib.metadata
import warnings

import pytest
import toy

import tilecore
from tilecore import plugins
from tilecore.errors import InternalError
from tilecore.plugins import PluginWarning, registry
from tilecore.targets import resolve_target


def test_discovery_agrees_with_the_standard_library(site):
    standard = {(point.name, point.value) for point in importlib.metadata.entry_points(group="tilecore")}
    site.install("extra", "")
    assert {(plugin.name, plugin.module) for plugin in plugins.installed()} == standard | {("extra", "extra")}


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("import not_there", "No module named 'not_there'"),
        ("TILECORE_API = 7", "plugin API 7, and this tilecore has API 1"),
        ("del TILECORE_API", "sets no TILECORE_API"),
        ("@tilecore.hookimpl\ndef tilecore_pases(target): ...", "tilecore_pases"),
        ("@tilecore.hookimpl\ndef tilecore_passes(traget): ...", "traget"),
        ("@tilecore.hookimpl\ndef tilecore_passes(target=None): ...", "default arguments"),
        ("@tilecore.hookimpl\ndef tilecore_targets(): return 1 / 0", "ZeroDivisionError"),
        ("@tilecore.hookimpl\ndef tilecore_targets(): return ['mine']", "AttributeError"),
    ],
)
def test_a_broken_plugin_disables_only_itself_and_says_why(site, source, reason):
    site.install("broken", source)
    with pytest.warns(PluginWarning, match=f"(?s)'broken' of broken-dist 1.0 is disabled.*{reason}"):
        assert tilecore.compile(toy.fill(), target="toy").get_kernel_source().startswith("level 0")
    with pytest.raises(tilecore.TileError, match=f"(?s)unknown target.*{reason}"):
        resolve_target("mine")


@pytest.mark.parametrize(
    "hook", ["passes(target)", "toolchains(target)", "generator(target)", "layout_rules(target)", "after_pass(name)"]
)
def test_another_plugins_failing_hook_does_not_stop_a_compile(site, hook):
    site.install("clumsy", f"@tilecore.hookimpl\ndef tilecore_{hook}: raise OSError('oops')")
    with pytest.warns(PluginWarning, match="clumsy-dist 1.0 failed: OSError: oops"):
        assert len(tilecore.compile(toy.fill(), target="toy").report.notes) == 4


def test_a_failing_key_contributor_keeps_the_kernel_out_of_the_cache(site):
    site.install("clumsy", "@tilecore.hookimpl\ndef tilecore_cache_key(ctx): raise OSError('oops')")
    with pytest.warns(PluginWarning):
        reports = [tilecore.compile(toy.fill(), target="toy").report for _ in range(2)]
    assert not reports[1].cache_hit and "clumsy" in reports[1].notes[-1].message


def test_a_failing_hook_of_the_targets_own_plugin_is_an_error(site):
    site.install(
        "half",
        """
        @tilecore.hookimpl
        def tilecore_targets(): return [tilecore.TargetKind("half", ())]
        @tilecore.hookimpl
        def tilecore_toolchains(target): raise KeyError("oops")
        """,
    )
    with pytest.raises(InternalError, match="tilecore_toolchains of plugin 'half'"):
        tilecore.compile(toy.fill(), target="half")


@pytest.mark.parametrize(
    ("hook", "answer", "use"),
    [
        ("targets()", "[tilecore.TargetKind('toy', ())]", {}),
        ("passes(target)", "[toy.Mark('c', after=('b',))]", {}),
        ("toolchains(target)", "[toy.Echo()]", {}),
        ("generator(target)", "print", {}),
        ("options()", "[tilecore.Option('toy.level', 5, '')]", {"toy.level": 1}),
    ],
)
def test_a_name_defined_twice_is_reported_with_both_plugins(site, hook, answer, use):
    site.install("rival", f"@tilecore.hookimpl\ndef tilecore_{hook}: return {answer}")
    with pytest.raises(tilecore.TileError, match="is defined by") as refusal:
        tilecore.compile(toy.fill(), target="toy", pass_configs=use)
    assert "rival-dist" in str(refusal.value) and "toy-dist" in str(refusal.value)


def test_only_the_contested_intrinsic_is_refused(site):
    for name in ("one", "two"):
        site.install(name, f"@tilecore.hookimpl\ndef tilecore_intrinsics(): return dict(both='{name}', {name}=1)")
    assert plugins.intrinsics()["one"] == plugins.intrinsics()["two"] == 1
    with pytest.raises(tilecore.TileError, match="intrinsic 'both' is defined by"):
        plugins.intrinsics()["both"]


def test_a_plugin_keeps_a_name_that_the_language_has_since_gained(site):
    import tilecore.language as T

    site.install("one", "@tilecore.hookimpl\ndef tilecore_intrinsics(): return dict(sort='theirs')")
    assert T.sort == "theirs" and T.topk.__module__ == "tilecore.language.sorting"


def test_the_order_of_installation_changes_nothing(site, monkeypatch):
    for name in ("one", "two"):
        site.install(name, f"@tilecore.hookimpl\ndef tilecore_cache_key(ctx): return dict(field='{name}')")
    found, seen = plugins.installed(), []
    for order in (found, found[::-1]):
        monkeypatch.setattr(plugins, "installed", order.copy)
        registry.cache_clear()
        seen.append((registry().plugins, tilecore.compile(toy.fill(), target="toy").report.cache_key))
    assert seen[0] == seen[1]


def test_an_observer_sees_each_pass_but_not_a_cache_hit(site):
    site.install("spy", "SEEN = []\n@tilecore.hookimpl\ndef tilecore_after_pass(name, after): SEEN.append(name)")
    for _ in range(2):
        tilecore.compile(toy.fill(), target="toy")
    assert importlib.import_module("spy").SEEN == ["b", "a", "c", "late"]


def test_the_first_party_plugins_load_cleanly():
    with warnings.catch_warnings(action="error"):
        assert {"passes", "interp", "cpu"} <= {plugin.name for plugin in plugins.Registry(plugins.installed()).plugins}


@pytest.mark.parametrize(
    "spelling",
    ["toy:big", "plaything:big", "toy -arch=big", {"kind": "toy", "arch": "big"}, tilecore.Target("toy", "big")],
)
def test_spellings_of_a_target(site, spelling):
    assert resolve_target(spelling) == tilecore.Target("toy", "big")


@pytest.mark.parametrize(
    ("wrong", "advice"), [("tyo", "Did you mean 'toy'"), (7, "is written"), ("", "is written"), ({}, "is written")]
)
def test_a_wrong_target_is_refused(site, wrong, advice):
    with pytest.raises(tilecore.TileError, match=advice):
        resolve_target(wrong)


def test_the_automatic_target_goes_by_environment_then_arrays_then_priority(site, monkeypatch):
    site.install(
        "chips",
        """
        @tilecore.hookimpl
        def tilecore_targets():
            yield tilecore.TargetKind("absent", (), devices=(90,), priority=9001, is_usable=lambda: False)
            yield tilecore.TargetKind("present", (), priority=9000)
        """,
    )
    assert (resolve_target().kind, resolve_target("auto", [90]).kind) == ("present", "absent")
    monkeypatch.setenv("TILECORE_TARGET", "toy")
    assert (resolve_target(None, [90]).kind, resolve_target("present").kind) == ("toy", "present")


def test_importing_loads_nothing_heavy(site):
    code = """
        import sys, tilecore.language, tilecore.jit
        assert not isinstance(tilecore.jit, type(sys))
        tilecore.compile(toy.fill(), target="toy")
        print(sorted({"numpy", "torch", "llvmlite", "rich", "cuda.bindings"} & sys.modules.keys()))
    """
    assert site.run(code) == "[]"


def test_every_public_name_exists():
    assert all(getattr(tilecore, name) is not None for name in tilecore.__all__)
    assert [tilecore.next_power_of_2(n) for n in (0, 1, 5, 8)] == [1, 1, 8, 8]
    assert [tilecore.cdiv(n, 4) for n in (0, 1, 4, 5)] == [0, 1, 1, 2]
