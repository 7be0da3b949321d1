"""A site's position, threads and facts are those that its statement really runs with."""

import pytest
from enumeration import BLOCK, THREAD, N, Run, Score, evaluate, program
from random_code import OUT, random_program

from tilecore import ir
from tilecore.analysis import Definitions, Site, ThreadGroup, rewrite_at, rewrite_bodies, walk_at
from tilecore.ir import build

MARK = ir.Store(OUT, (THREAD,), N)
PROMISE = ir.Assume(build.lt(N, 8))


def test_random_programs():
    score = Score()
    for seed in range(150):
        kernel, launch = random_program(seed, promises=True)
        sites = {site.position: (stmt, site) for stmt, site in walk_at(launch.body, Site.of(kernel, launch))}
        names, seen = Definitions.of(launch.body), {}
        for step in (step for n in range(-1, 4) for step in Run(launch, n, seed).steps):
            stmt, site = sites[step.position]
            assert stmt is step.stmt
            assert site.enclosing == tuple(sites[step.position[:end]][0] for end in range(1, len(step.position), 2))
            for values in step.threads:
                assert 0 <= values[THREAD] - site.group.first < site.group.size
                for var, value in values.items():
                    seen.setdefault((step.position, var), set()).add(value)
            values = step.threads[-1]
            assert all(evaluate(names.resolve(var), values) == value for var, value in values.items())
        for (position, var), values in seen.items():
            low, high = sites[position][1].facts.range(var)
            for limit in range(4):
                score.add(high <= limit, max(values) <= limit, var, position, launch)
                score.add(low >= limit, min(values) >= limit, var, position, launch)
    score.require(0.7)


def is_known_at_mark(*body):
    kernel, launch = program(body, (OUT,), blocks=2)
    (site,) = (site for stmt, site in walk_at(launch.body, Site.of(kernel, launch)) if stmt is MARK)
    return site.facts.proves(PROMISE.condition)


def test_a_condition_holds_in_its_own_arm_alone():
    other = ir.Store(OUT, (N,), N)
    assert is_known_at_mark(ir.If(PROMISE.condition, (MARK,), (other,)))
    assert is_known_at_mark(ir.If(build.le(8, N), (), (MARK,)))
    assert not is_known_at_mark(ir.If(PROMISE.condition, (other,), (MARK,)))
    assert not is_known_at_mark(ir.If(PROMISE.condition, (other,)), MARK)


def test_a_promise_holds_for_the_rest_of_its_body():
    sometimes = build.eq(BLOCK, 0)
    assert is_known_at_mark(ir.If(sometimes, (PROMISE, MARK)))
    assert not is_known_at_mark(ir.If(sometimes, (MARK, PROMISE)))
    assert not is_known_at_mark(ir.If(sometimes, (PROMISE,)), MARK)
    assert not is_known_at_mark(ir.For(ir.Var("k", N.dtype), BLOCK, (MARK, PROMISE)))


@pytest.mark.parametrize(
    "between",
    [ir.If(build.le(8, N), (ir.Jump("return"),)), ir.Assert(build.lt(N, 8), "small"), ir.While(build.le(8, N), ())],
    ids=lambda stmt: type(stmt).__name__,
)
def test_a_promise_that_may_not_be_reached_says_nothing_of_what_precedes_it(between):
    assert not is_known_at_mark(MARK, between, PROMISE)
    assert is_known_at_mark(MARK, PROMISE)  # the call checks this one before anything runs


def test_rewrites_give_the_positions_that_the_walk_does():
    for seed in range(20):
        kernel, launch = random_program(seed)
        start, by_site, by_body = Site.of(kernel, launch), {}, {}

        def note_body(path, body, by_body=by_body):
            by_body.update({(*path, at): stmt for at, stmt in enumerate(body)})
            return body

        def note_site(stmt, site, by_site=by_site):
            by_site[site.position] = stmt

        assert rewrite_at(launch.body, start, note_site) == launch.body
        assert rewrite_bodies(launch.body, note_body) == launch.body
        assert by_site == by_body == {site.position: stmt for stmt, site in walk_at(launch.body, start)}


def test_thread_groups_agree_with_sets_of_threads():
    groups = {ThreadGroup(first, size): set(range(first, first + size)) for first in range(3) for size in (1, 2, 3)}
    for group, threads in groups.items():
        assert {t for t in range(8) if evaluate(group.includes(THREAD), {THREAD: t})} == threads
        assert all(group.covers(other) == (theirs <= threads) for other, theirs in groups.items())
        assert all(group.overlaps(other) == bool(theirs & threads) for other, theirs in groups.items())


def test_a_branch_whose_arms_are_one_body_tells_it_nothing():
    body = (MARK,)
    site, branch = Site.of(*program((), (OUT,))), ir.If(PROMISE.condition, body, body)
    assert not site.inside(branch, body, 1).facts.proves(PROMISE.condition)


@pytest.mark.parametrize(("first", "size", "is_whole"), [(32, 64, True), (16, 32, False), (32, 48, False)])
def test_a_group_of_whole_warps_begins_and_ends_on_one(first, size, is_whole):
    assert ThreadGroup(first, size).is_whole_warps == is_whole
