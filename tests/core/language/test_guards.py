"""A remembered kernel serves only while all that tracing read stays the same."""

import array
import collections
import dataclasses
import enum
import functools
import gc
import operator
import os
import sys
import types
import warnings
import weakref

import numpy as np
import pytest

import tilecore
import tilecore.language as T
from tilecore import memo
from tilecore.memo import RecompileWarning

FACTOR, WIDTH, TRACES = 1, 2, 0
THIS = sys.modules[__name__]


def eager(read):
    """A function whose result is `read(setting)`, as that was when it was traced."""

    @tilecore.jit(target="interp")
    def constant(setting=None):
        Y = T.empty(1, "float64")
        with T.Kernel(1):
            Y[0] = read(setting)
        return Y

    return lambda *args: constant(*args)[0], constant.compile


def lazy(read):
    @tilecore.jit(target="interp", out_idx=0)
    def constant(setting=None):
        value = read(setting)

        @T.prim_func
        def main(Y: T.Tensor(1, "float64")):
            with T.Kernel(1):
                Y[0] = value

        return main

    return lambda *args: constant(*args)()[0], constant


styles = pytest.mark.parametrize("style", [eager, lazy])


class Layer:
    shared = 1
    __slots__ = ("__dict__", "slot")

    def __init__(self):
        self.plain = self.slot = self._hidden = self.scale_2 = self.calls = 1
        self.inner, self.items, self.table = types.SimpleNamespace(deep=1), [1], {"a": [1]}
        self.long, self.members, self.array, self.function = list(range(1, 99)), {1}, np.ones(2), lambda: 1
        self.ordered, self.wrapped, self.packed = {"a": 1, "b": 2}, collections.UserDict(a=1), array.array("i", [1])
        self.proxy, self.view, self.label = types.MappingProxyType(self.table), self.ordered.values(), "plain"

    @property
    def computed(self):
        return self._hidden

    def method(self):
        return self.inner.deep

    @T.macro
    def inlined(self):
        return self.plain

    @classmethod
    def of_class(cls):
        return cls.shared

    def __getitem__(self, key):
        return self.table[key][0]


def setter(name, value=2):
    return lambda layer, patch: setattr(layer, name, value)


def helper():
    return FACTOR


STATE = {
    "attribute": (lambda it: it.plain, setter("plain")),
    "slot": (lambda it: it.slot, setter("slot")),
    "property": (lambda it: it.computed, setter("_hidden")),
    "method": (lambda it: it.method(), lambda it, _: setattr(it.inner, "deep", 2)),
    "patched method": (lambda it: it.method(), lambda _, patch: patch.setattr(Layer, "method", lambda self: 2)),
    "replaced object": (lambda it: it.inner.deep, setter("inner", types.SimpleNamespace(deep=2))),
    "class attribute": (lambda it: it.shared, lambda _, patch: patch.setattr(Layer, "shared", 2)),
    "class method": (lambda it: it.of_class(), lambda _, patch: patch.setattr(Layer, "shared", 2)),
    "shadowed class attribute": (lambda it: it.shared, setter("shared")),
    "subscript": (lambda it: it["a"], lambda it, _: it.table["a"].insert(0, 2)),
    "length": (lambda it: len(it.items), lambda it, _: it.items.append(0)),
    "long list": (lambda it: it.long[0], lambda it, _: it.long.__setitem__(0, 2)),
    "set": (lambda it: max(it.members), lambda it, _: it.members.add(2)),
    "new key": (lambda it: it.table.get("b", 1), lambda it, _: it.table.update(b=2)),
    "order": (lambda it: next(iter(it.ordered.values())), lambda it, _: it.ordered.update(a=it.ordered.pop("a"))),
    "library's collection": (lambda it: it.wrapped["a"], lambda it, _: it.wrapped.update(a=2)),
    "packed array": (lambda it: it.packed[0], lambda it, _: it.packed.insert(0, 2)),
    "proxy": (lambda it: len(it.proxy), lambda it, _: it.table.update(b=2)),
    "view": (lambda it: min(it.view), lambda it, _: it.ordered.update(a=3)),
    "name in a variable": (lambda it: getattr(it, it.label), setter("plain")),
    "attrgetter": (operator.attrgetter("inner.deep"), lambda it, _: setattr(it.inner, "deep", 2)),
    "globals": (lambda _: globals()["FACTOR"], lambda _, patch: patch.setattr(THIS, "FACTOR", 2)),
    "array": (lambda it: it.array[1], lambda it, _: it.array.fill(2)),
    "array's shape": (lambda it: it.array.shape[0] - 1, setter("array", np.ones(3))),
    "stored function": (lambda it: it.function(), setter("function", lambda: 2)),
    "getattr": (lambda it: getattr(it, "optional", 1), setter("optional")),
    "computed name": (lambda it: getattr(it, f"scale_{len(it.items) + 1}"), setter("scale_2")),
    "vars": (lambda it: vars(it)["plain"], setter("plain")),
    "global": (lambda _: FACTOR, lambda _, patch: patch.setattr(THIS, "FACTOR", 2)),
    "helper's global": (lambda _: helper(), lambda _, patch: patch.setattr(THIS, "FACTOR", 2)),
    "partial": (functools.partial(lambda f, _: f(), helper), lambda _, patch: patch.setattr(THIS, "FACTOR", 2)),
    "module's attribute": (lambda _: THIS.FACTOR, lambda _, patch: patch.setattr(THIS, "FACTOR", 2)),
    "redefined helper": (lambda _: helper(), lambda _, patch: patch.setattr(THIS, "helper", lambda: 2)),
    "environment": (lambda _: int(os.environ.get("A_SCALE", 1)), lambda _, patch: patch.setenv("A_SCALE", "2")),
    "getenv": (lambda _: int(os.getenv("A_SCALE", "1")), lambda _, patch: patch.setenv("A_SCALE", "2")),
}


@styles
@pytest.mark.parametrize("name", STATE)
def test_a_change_is_seen(name, style, monkeypatch):
    read, change = STATE[name]
    (call, kernel_for), layer = style(read), Layer()
    assert (call(layer), kernel_for(layer)) == (1, kernel_for(layer))
    change(layer, monkeypatch)
    assert (call(layer), kernel_for(layer)) == (2, kernel_for(layer))


@styles
@pytest.mark.parametrize(
    ("read", "first", "second"),
    [
        (float, np.float32(0.0), np.float32(-0.0)),
        (max, frozenset([0.0]), frozenset([-0.0])),
        (max, {0.0: "key"}, {-0.0: "key"}),
        (lambda numbers: numbers.stop, range(0, 3, 2), range(0, 4, 2)),
        (lambda number: number.imag, 0j, complex(0, -0.0)),
    ],
)
def test_values_that_python_holds_equal_are_told_apart(read, first, second, style):
    state = [first]
    by_argument, by_state = style(read)[0], style(lambda _: read(state[0]))[0]
    for state[0] in (first, second):
        assert by_argument(state[0]).hex() == by_state().hex() == float(read(state[0])).hex()


def test_torchs_collections_and_uncounted_writes():
    nn = pytest.importorskip("torch").nn
    layers, heads = nn.Sequential(nn.LayerNorm(1, eps=1)), nn.ModuleDict({"a": nn.Dropout(0.5)})
    call = eager(lambda _: layers[0].eps * len(layers) * heads["a"].p * layers[0].weight.item())[0]
    changes = [
        lambda: setattr(layers[0], "eps", 2),
        lambda: layers.append(nn.Identity()),
        lambda: setattr(heads["a"], "p", 1),
        lambda: layers[0].weight.data.mul_(2),
    ]
    assert [(call(), change())[0] for change in changes] + [call()] == [0.5, 1, 2, 4, 8]


def test_a_macro_of_an_object():
    (call, _), layer = eager(lambda it: it.inlined()), Layer()
    assert call(layer) == 1
    layer.plain = 2
    assert call(layer) == 2


@styles
def test_a_variable_of_the_enclosing_function(style):
    call, _ = style(lambda _: scale)
    for scale in (1, 0.0, -0.0, 2.5):
        assert repr(float(call())) == repr(float(scale))


@styles
def test_an_object_within_a_list_and_a_mutable_default(style):
    layer, options = Layer(), {"offset": 0}
    call, _ = style(lambda setting, options=options: setting[0].plain + options["offset"])
    assert call([layer]) == 1
    layer.plain = 2
    assert call([layer]) == 2
    options["offset"] = 10
    assert call([layer]) == 12


@styles
def test_going_back_to_an_earlier_state_finds_its_kernel(style):
    (_, kernel_for), layer = style(lambda it: it.plain), Layer()
    first = kernel_for(layer)
    layer.plain = 2
    second = kernel_for(layer)
    layer.plain = 1
    assert kernel_for(layer) is first is not second


@styles
def test_what_tracing_does_not_read_may_change(style):
    (_, kernel_for), layer = style(lambda it: it.inner.deep + it.array.shape[0] + len(it.items)), Layer()
    first = kernel_for(layer)
    layer.calls, layer.inner.other, layer.array, layer.items = 2, 5, np.zeros(2), [1]
    assert kernel_for(layer) is first


@styles
def test_what_tracing_itself_changes_is_no_input(style):
    log, squares = [], {}

    def read(setting):
        global TRACES
        TRACES += 1
        log.append(setting)
        return squares.setdefault(setting, setting**2)

    call, _ = style(read)
    assert [call(n) for n in (1, 2, 1, 2, 1)] == [1, 4, 1, 4, 1]
    assert log == [1, 2]


class Mode(enum.Enum):
    FAST = 1


@dataclasses.dataclass(frozen=True)
class Config:
    scale: float
    mode: Mode = Mode.FAST
    inner: object = None


@styles
def test_equal_objects_share_a_kernel_unless_they_trace_differently(style):
    call, kernel_for = style(lambda it: it.inner.scale * it.mode.value)
    assert kernel_for(Config(1, inner=Config(0.0))) is kernel_for(Config(1, inner=Config(0.0)))
    assert np.signbit(call(Config(1, inner=Config(-0.0))))


def test_a_global_that_only_an_annotation_names(monkeypatch):
    @tilecore.jit(target="interp")
    def clear(X):
        X: T.Tensor((WIDTH,), "float32")
        with T.Kernel(1):
            T.clear(X)

    clear(np.ones(2, "float32"))
    monkeypatch.setattr(THIS, "WIDTH", 3)
    clear(x := np.ones(3, "float32"))
    assert not x.any()


def test_a_torch_module():
    torch = pytest.importorskip("torch")

    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.drop, self.weight = torch.nn.Dropout(0.25), torch.nn.Parameter(torch.ones(4))
            self.register_buffer("gain", torch.tensor(1.0))

    call, kernel_for = eager(lambda it: (it.drop.p if it.drop.training else 1) * it.weight.shape[0] * it.gain)
    block = Block()
    first = kernel_for(block)
    block.weight.detach().add_(1)  # as an optimiser does
    assert (call(block), kernel_for(block)) == (1, first)
    assert call(block.eval()) == 4
    block.gain.mul_(2)
    assert call(block) == 8


@styles
@pytest.mark.parametrize("cause", ["setting", "setting.plain"])
def test_a_value_that_keeps_changing_is_named_once(style, cause):
    (call, _), layer = style(lambda it: it.plain if isinstance(it, Layer) else it), Layer()
    with pytest.warns(RecompileWarning, match=f"`{cause}` changed") as caught:
        for layer.plain in range(40):
            assert call(layer if "." in cause else layer.plain) == layer.plain
    assert [warning.filename for warning in caught] == [__file__]


@styles
def test_old_kernels_are_forgotten(style, monkeypatch):
    monkeypatch.setattr(memo, "LIMIT", 4)
    call, kernel_for = style(float)
    call(0)
    oldest = weakref.ref(kernel_for(0))
    with warnings.catch_warnings(action="ignore"):
        assert [call(n) for n in range(1, 9)] == list(range(1, 9))
    gc.collect()
    assert oldest() is None
    assert call(0) == 0
