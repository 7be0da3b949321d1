"""Running one program on one target, and comparing what it leaves with what the oracle left."""

import functools
import hashlib
import linecache
import math
import re
import traceback
from unittest import mock

import attrs

import tilecore
from tilecore.errors import CheckError, UnsupportedError
from tilecore.options import declared_options

from . import canonical, oracle
from .arguments import Arguments
from .respell import respell, respelled

#: In place of a target: nothing runs, and the program's canonical IR is compared with that of another spelling.
CANONICAL = "canonical"

#: Passes that only make a kernel faster, and so can be left out.
OPTIONAL_PASSES = ("simplify", "vectorize")
#: Options that switch an optimisation, whatever the spelling of their keys.
_SWITCH = re.compile(r"\.disable_(?!thread_storage_sync|data_race_check)|aggressive")
FAST_MATH, SANITIZE, MULTIPROCESSORS = "tl.enable_fast_math", "tilecore.sanitize", "tilecore.cuda.multiprocessors"
#: One option, with two settings that lead to different code.
SPLIT_K, STREAM_K = "tilecore.cuda.split_k", "tilecore.cuda.split_k (streamed)"
#: Other options, and what each is turned to. On two multiprocessors, a small grid is scheduled as a large one is.
_SETTINGS = {FAST_MATH: True, SANITIZE: 1, MULTIPROCESSORS: 2, SPLIT_K: 3, STREAM_K: 2}
_CHANCES = {FAST_MATH: 0.6, MULTIPROCESSORS: 0.6, SPLIT_K: 0.2, STREAM_K: 0.25}


@attrs.frozen
class Setup:
    """A target, the options to turn over, and the passes to leave out. `CANONICAL` has respellings instead."""

    target: str
    switched: tuple = ()
    without: tuple = ()
    respellings: tuple = ()

    @property
    def is_on_gpu(self):
        return self.target.partition(":")[0] == "cuda"

    def options(self):
        configs = {key.partition(" ")[0]: _SETTINGS.get(key, True) for key in self.switched}
        if self.is_on_gpu:
            configs["tilecore.cuda.watchdog"] = True
        pipeline = functools.reduce(tilecore.Pipeline.without, self.without, tilecore.Pipeline.default(self.target))
        return {"target": self.target, "pass_configs": configs, "pipeline": pipeline}


@functools.cache
def _optimisations(target):
    switches = [key for key, option in declared_options().items() if _SWITCH.search(key) and not option.default]
    switches += [key for key in _SETTINGS if key != SANITIZE or not target.startswith("ascend")]
    return sorted(switches), [name for name in tilecore.Pipeline.default(target).names if name in OPTIONAL_PASSES]


def varied(random, target):
    """A setup in which some of the target's options are turned over, and some passes are left out."""
    chosen = (
        [name for name in names if random.random() < _CHANCES.get(name, 0.12)] for names in _optimisations(target)
    )
    return Setup(target, *map(tuple, chosen))


def in_another_spelling(random, source):
    """The setup that compares a program's canonical IR with that of a respelling."""
    try:
        rules = canonical.free_rules(tilecore.lower(load(source)["main"], "cuda:sm_90a", until="promote-variables"))
    except tilecore.TileError:  # `judge` decides whether it may be refused
        rules = []
    return Setup(CANONICAL, respellings=respell(source, random, rules)[1])


@attrs.frozen
class Verdict:
    """`kind` is "agrees", "unsupported" or "too large" (as the target says), "rightly refused", or a failure.

    A refusal is right if it matches the pattern that the program gives as `MAY_BE_REFUSED`.
    """

    kind: str
    detail: str = ""
    #: What the compiler said that it did, without names or numbers.
    choices: frozenset = attrs.field(default=frozenset(), eq=False)

    @property
    def failed(self):
        return self.kind not in ("agrees", "unsupported", "too large", "rightly refused")

    @property
    def cause(self):
        """What failures that are probably one fault have in common."""
        summary = self.detail.partition("\n")[0] if self.kind not in ("mismatch", "spelling") else ""
        return f"{self.kind}: {re.sub(r'[a-zA-Z_]*[0-9]+', '#', summary)[:90]}"


@functools.lru_cache(maxsize=2)
def load(source):
    """The names that a program defines."""
    filename = f"<program {hashlib.sha256(source.encode()).hexdigest()[:8]}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    names = {"__name__": "program"}
    exec(compile(source, filename, "exec"), names)
    return names


@functools.lru_cache(maxsize=1)
def build(source, setup):
    return tilecore.compile(load(source)["main"], **setup.options())


def choices(kernel):
    clauses = (
        re.split(r"[;,]|(?<!`):", re.sub(r"(`\w+`(, )?)+", "`_`", str(note).partition(": ")[2]))[0]
        for note in kernel.report.notes
    )
    return frozenset(re.sub(r"\d+", "N", clause.partition(" (")[0]) for clause in clauses)


def _few_resident_blocks():
    """So few that the loops of a persistent grid go round, however small it is. They make whole clusters."""
    name = "tilecore_cuda.runtime.function.Function._count_resident"
    return mock.patch(name, lambda function, handle: max(math.prod(function._cluster), 2))


@functools.lru_cache(maxsize=1)
def reference(source):
    """The arguments as the oracle leaves them."""
    arguments = Arguments(oracle.Program(source))
    arguments.give_to_oracle()
    return arguments


def run(source, setup):
    """The arguments as a target leaves them."""
    kernel, arguments = build(source, setup), Arguments(reference(source).program)
    if setup.is_on_gpu:
        with _few_resident_blocks():
            arguments.give_on_gpu(kernel)
    else:
        arguments.give_on_host(kernel)
    return arguments


def _describe(error):
    return f"{type(error).__name__}: {error}\n\n{''.join(traceback.format_exception(error, limit=-6))}"


def _compare(source, setup):
    if setup.target == CANONICAL:
        difference = canonical.difference(load(source)["main"], load(respelled(source, setup.respellings))["main"])
        return Verdict("spelling" if difference else "agrees", difference)
    differences = run(source, setup).differences(reference(source))
    return Verdict("mismatch" if differences else "agrees", "\n".join(differences), choices(build(source, setup)))


def _mistake(source):
    """What the interpreter's checks find wrong with a program, if anything."""
    try:
        run(source, Setup("interp"))
    except CheckError as error:
        return str(error)
    except Exception:
        return None
    return None


def judge(source, setup):
    try:
        reference(source)
    except Exception as error:
        return Verdict("no oracle", _describe(error))
    try:
        verdict = _compare(source, setup)
    except UnsupportedError as error:
        return Verdict("unsupported", str(error))
    except CheckError as error:
        verdict = Verdict("check", str(error))
    except tilecore.TileError as error:
        if re.search(r"needs \d+ bytes of shared memory", str(error)):
            return Verdict("too large", str(error))
        if re.search(reference(source).program.names.get("MAY_BE_REFUSED", "(?!)"), str(error)):
            return Verdict("rightly refused", str(error))
        return Verdict("refused", _describe(error))
    except Exception as error:
        return Verdict("internal error", _describe(error))
    if verdict.kind in ("mismatch", "check") and (mistake := _mistake(source)):
        return Verdict("illegal", mistake)
    return verdict


def reproducer(source, setup, verdict):
    """A module that `python -m tests.fuzz FILE` runs again."""
    lines = f"{verdict.kind}: {verdict.detail}".partition("\n\nTraceback")[0].splitlines()[:30]
    setup = (setup.target, setup.switched, setup.without, tuple(map(tuple, setup.respellings)))
    return "".join(f"# {line}\n" for line in lines) + f"{source.rstrip()}\n\n\nSETUP = {setup}\n"
