"""Running passes: each is timed and recorded, a stranger's work is verified, and a failure names its author."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import attrs

from tilecore.context import Pass, PassContext, Target
from tilecore.errors import InternalError, TileError
from tilecore.ir import Body, Composite, History, Kernel, Launch, Note, Stmt, visit
from tilecore.plugins import registry
from tilecore.targets import Backend, share_passes

#: How many times a composite may be replaced by others.
_DEEPEST = 32


@attrs.frozen
class Step:
    """What one pass did."""

    name: str
    before: Kernel
    after: Kernel
    seconds: float


def _package(code: object) -> str:
    return str(getattr(code, "__module__", None)).partition(".")[0]


def is_foreign(code: object) -> bool:
    """Whether a pass, a rule or a statement comes from outside tilecore and its own backends."""
    return _package(code) not in registry().first_party


def _origin(code: object) -> str:
    owners = (f"{p.distribution} {p.version}" for p in registry().plugins if _package(code) in p.packages)
    return next(owners, str(getattr(code, "__module__", None)))


def described(one: Pass) -> str:
    return f"the pass {one.name!r} (from {_origin(one)})"


def _verify(kernel: Kernel, culprit: str, before: Kernel | None = None) -> None:
    from tilecore.verifying import check  # which a compile with tilecore's own passes never loads

    check(kernel, culprit, before)


@contextlib.contextmanager
def blamed(culprit: str, kernel: Kernel) -> Iterator[None]:
    """Turn any error that no user could have caused into an `InternalError` that names its author."""
    try:
        yield
    except TileError:
        raise
    except Exception as error:
        raise InternalError(f"{culprit} failed on {kernel.name}: {type(error).__name__}: {error}") from error


@contextlib.contextmanager
def reproducible(kernel: Kernel, ctx: PassContext, one: Pass | None) -> Iterator[None]:
    """On an internal error, leave a file that repeats it: by running a pass, or else by compiling the kernel."""
    try:
        yield
    except TileError:
        raise
    except Exception as error:
        from tilecore import reproducers

        reproducers.attach(error, kernel, ctx, one)
        raise


def _is_kept(stmt: Stmt, kept: tuple[str, ...]) -> bool:
    return not isinstance(stmt, Composite) or any(cls.__name__ in kept for cls in type(stmt).__mro__)


def without_composites(kernel: Kernel, kept: tuple[str, ...] = ()) -> Kernel:
    """Expand each `Composite`, unless `kept` names its class or a base of that."""
    is_kept = partial(_is_kept, kept=kept)
    return visit.map_launch_bodies(kernel, lambda launch: visit.expanded(launch.body, is_kept))


def lower_composites(kernel: Kernel, ctx: PassContext) -> tuple[Kernel, list[str]]:
    """Replace each by the first rule that takes it, or else by its expansion. Also names the strangers' that did."""
    kind, authors = Backend(ctx.target).kind, dict[str, None]()

    def lower(stmt: Stmt, depth: int = 0) -> Body | None:
        if not isinstance(stmt, Composite):
            return None
        ways: list[tuple[str, object, Callable[[], visit.Replacement]]]
        ways = [("a lowering rule for", rule, partial(rule, stmt, ctx)) for rule in ctx.lowering_rules]
        ways = ways if kind.lowers_composites else []
        ways += [] if _is_kept(stmt, kind.composites) else [("the expansion of", stmt, stmt.expand)]
        for how, author, way in ways:
            with blamed(what := f"{how} {type(stmt).__name__} (from {_origin(author)})", kernel):
                simpler = way()
                body = None if simpler is None or simpler is stmt else visit.as_body(simpler, stmt)
            if body is not None:
                if depth > _DEEPEST:
                    raise InternalError(f"{what} failed on {kernel.name}: it gives back what it takes, without end")
                authors.update({what: None} if is_foreign(author) else {})
                return tuple(
                    part
                    for s in body
                    for part in ((s,) if s is stmt else visit.rewrite((s,), partial(lower, depth=depth + 1)))
                )
        return None

    lowered = visit.map_launch_bodies(kernel, lambda launch: visit.rewrite(launch.body, lower))
    warnings = [note for launch in kernel.launches for note in _varying_operands(launch)]
    return lowered.noting(warnings) if warnings else lowered, list(authors)


def _varying_operands(launch: Launch) -> Iterator[Note]:
    """Warn of composites whose threads may differ on an operand, which their expansions' loops would not show."""
    from tilecore.analysis import Uniformity  # which a hit in the cache never loads

    if composites := visit.find(launch.body, Composite):
        varies = Uniformity.of(launch).varies
        message = "a tile operation's threads must agree on its operands, but this has one that may differ between them"
        for stmt in composites:
            if any(map(varies, visit.operands(stmt))):
                yield Note("check-agreement", message, stmt.loc, is_warning=True)


def _apply(one: Pass, kernel: Kernel, ctx: PassContext) -> Kernel:
    with blamed(described(one), kernel):
        result = one(kernel, ctx)
    if not isinstance(result, Kernel):
        raise InternalError(f"{described(one)} returned {type(result).__name__}, where a Kernel was expected")
    if (result.params, result.outputs) != (kernel.params, kernel.outputs):
        raise InternalError(f"{described(one)} changed the kernel's parameters or outputs")
    return result


def passes_done(kernel: Kernel, target: Target) -> tuple[str, ...]:
    """The passes that a kernel has been through on its way to this target."""
    history = kernel.history
    return history.passes if history and share_passes(history.target, target) else ()


def with_rules(ctx: PassContext) -> PassContext:
    layout, lowering = map(Backend(ctx.target).rules, ("tilecore_layout_rules", "tilecore_lowering_rules"))
    return attrs.evolve(ctx, layout_rules=layout + ctx.layout_rules, lowering_rules=lowering + ctx.lowering_rules)


def run_passes(
    passes: Iterable[Pass], kernel: Kernel, ctx: PassContext, observe: Callable[[Step], object] | None
) -> Kernel:
    ctx, done = with_rules(ctx), passes_done(kernel, ctx.target)
    setting = os.environ.get("TILECORE_VERIFY", "")
    checks_all, checks_foreign = setting not in ("", "0"), setting != "0"
    rules = sorted({_origin(rule) for rule in (*ctx.layout_rules, *ctx.lowering_rules) if is_foreign(rule)})
    helped = f", with the rules of {' and '.join(rules)}," if rules else ""
    if checks_all:
        _verify(kernel, "the frontend")
    with reproducible(kernel, ctx, None):
        kernel, authors = lower_composites(kernel, ctx)
        if authors and checks_foreign:
            _verify(kernel, " or ".join(authors))
    for one in passes:
        with reproducible(kernel, ctx, one):
            start, done = time.perf_counter(), (*done, one.name)
            result = _apply(one, kernel, ctx)
            seconds = time.perf_counter() - start
            if result is not kernel:
                if checks_foreign and is_foreign(one):
                    _verify(result, described(one), kernel)
                elif checks_all or (checks_foreign and rules):
                    _verify(result, described(one) + helped)
                result = attrs.evolve(result, history=History(str(ctx.target), done))
        step = Step(one.name, kernel, result, seconds)
        registry().ask("tilecore_after_pass", **attrs.asdict(step, recurse=False), ctx=ctx)
        if observe:
            observe(step)
        kernel = result
    return kernel
