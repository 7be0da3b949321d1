"""Other spellings of a program, with the same meaning.

Each rule takes a statement and returns the statements that replace it, or None where it does not apply.
A `Respelling` names its statement by its text, so it still applies after other parts of the program are cut away.
"""

import ast
import math
import random
import textwrap
import typing

from .outline import (
    Outline,
    callee,
    holds_any,
    is_index_arithmetic,
    is_pure,
    names_bound,
    names_read,
    returns,
    subscripts,
)

text = ast.unparse


class Respelling(typing.NamedTuple):
    rule: str
    line: str
    seed: int


def _parsed(*lines):
    return ast.parse("\n".join(lines)).body


def _block(header, body):
    return f"{header}:\n" + textwrap.indent("\n".join(s if isinstance(s, str) else text(s) for s in body), "    ")


def _replaced(stmt, is_replaced, spelling):
    class Replacer(ast.NodeTransformer):
        def visit(self, node):
            return ast.parse(spelling, mode="eval").body if is_replaced(node) else self.generic_visit(node)

    return Replacer().visit(stmt)


def _always_evaluated(node):
    """An expression and those of its parts that are evaluated whenever it is. Slices are left out."""
    match node:
        case ast.IfExp(test=first) | ast.BoolOp(values=[first, *_]):
            parts = [first]
        case ast.Call(args=args):
            parts = args[:1] if callee(node) == "T.if_then_else" else args
        case ast.BinOp() | ast.UnaryOp() | ast.Compare(ops=[_]) | ast.Tuple() | ast.Subscript():
            parts = [part for part in ast.iter_child_nodes(node) if isinstance(part, ast.expr)]
        case _:
            return []
    return [node, *(inner for part in parts for inner in _always_evaluated(part))]


def _scalars(program, stmt):
    """The run-time scalar expressions that a statement evaluates once, before it writes anything."""
    match stmt:
        case ast.Assign([target], value) | ast.AugAssign(target, _, value) if is_pure(stmt):
            parts = (part for part in _always_evaluated(target) if not isinstance(getattr(part, "ctx", 0), ast.Store))
            found = [*_always_evaluated(value), *parts]
        case ast.If(test) if is_pure(test):
            found = _always_evaluated(test)
        case ast.Expr(ast.Call(args=args)) if callee(stmt.value).startswith("T.") and all(map(is_pure, args)):
            found = [part for arg in args for part in _always_evaluated(arg)[isinstance(arg, ast.Subscript) :]]
        case _:
            return []
    kinds = ast.BinOp | ast.Compare | ast.Call
    return [
        node for node in found if (isinstance(node, kinds) or program.is_element(node)) and names_read(node) - {"T"}
    ]


def name_value(program, site, chooser, name):
    """A subexpression gets a name, which is used once."""
    if not (options := _scalars(program, site.stmt)):
        return None
    node = chooser.choice(options)
    return [*_parsed(f"{name} = {text(node)}"), _replaced(site.stmt, lambda other: other is node, name)]


def name_index(program, site, chooser, name):
    """Index arithmetic gets a name, which is used wherever the rest of the body has the same expression."""
    rest = site.body[site.position :]
    indices = site.indices - names_bound(*rest)
    sums = [node for stmt in rest for node in ast.walk(stmt) if isinstance(node, ast.BinOp)]
    options = [text(node) for node in sums if is_index_arithmetic(node, indices) and names_read(node)]
    if not options or holds_any(rest, ast.Lambda | ast.FunctionDef):
        return None
    value = chooser.choice(options)
    for stmt in rest:
        _replaced(stmt, lambda node: isinstance(node, ast.BinOp) and text(node) == value, name)
    return [*_parsed(f"{name} = {value}"), site.stmt]


def _dtype(program, site, node):
    if program.is_element(node):
        return program.buffer(node).dtype
    if callee(node) == "T.cast" and isinstance(node.args[1], ast.Constant):
        return node.args[1].value
    return "int32" if is_index_arithmetic(node, site.indices) else None


def variable(program, site, chooser, name):
    """A subexpression goes through a variable that is assigned once."""
    options = [node for node in _scalars(program, site.stmt) if _dtype(program, site, node)]
    if not options:
        return None
    node = chooser.choice(options)
    start = f'{name} = T.alloc_var("{_dtype(program, site, node)}"'
    spelling = chooser.choice([f"{start}, init={text(node)})", f"{start})\n{name} = {text(node)}"])
    return [*_parsed(spelling), _replaced(site.stmt, lambda other: other is node, name)]


def macro(program, site, chooser, name):
    """Some statements move into a macro, which takes the names that they read and returns those that they bind."""
    stop = site.position + chooser.randint(1, 4)
    moved, later = site.body[site.position : stop], site.body[stop:]
    if returns(moved) or holds_any(moved, ast.Break | ast.Continue | ast.FunctionDef | ast.Lambda | ast.comprehension):
        return None
    local = names_bound(program.main) | {param.arg for param in program.main.args.args}
    plain = names_bound(*moved) - program.variables
    assigned = [node for stmt in moved for node in ast.walk(stmt) if isinstance(node, ast.Assign | ast.AugAssign)]
    counters = plain - names_bound(*assigned)
    elsewhere = [node for node in ast.walk(program.main) if isinstance(node, ast.Assign) and node not in assigned]
    declared = names_bound(*(node for node in assigned if callee(node.value) == "T.alloc_var"))
    used_later = names_read(*later) | names_bound(*later)
    if plain & names_bound(*elsewhere) or counters & site.indices or declared & used_later:
        return None
    if site.in_parallel and names_bound(*moved) & program.variables - declared:
        return None  # the oracle tells from a loop's own text that its threads keep running sums
    params = sorted((names_read(*moved) | names_bound(*moved)) & local - plain - declared)
    results = ", ".join(sorted((plain - counters) & names_read(*later)))
    if results and plain - counters - names_bound(*(stmt for stmt in moved if isinstance(stmt, ast.Assign))):
        return None
    signature = ", ".join(f"{param}: T.Ref" if param in program.variables else param for param in params)
    definition = _block(f"@T.macro\ndef {name}({signature})", [*moved, f"return {results}" if results else ""])
    program.module.body.insert(program.module.body.index(program.main), *_parsed(definition))
    del site.body[site.position + 1 : stop]
    call = f"{name}({', '.join(params)})"
    return _parsed(f"{results} = {call}" if results else call)


def loop_guard(program, site, chooser, name):
    """A loop's body goes under a condition that the loop's bounds imply."""
    loop = site.stmt
    if not isinstance(loop, ast.For) or not (kind := callee(loop.iter)):
        return None
    bounds = loop.iter.args
    if not all(is_index_arithmetic(bound, site.indices) for bound in bounds):
        return None
    if kind in ("T.Parallel", "T.grid"):
        counters = loop.target.elts if isinstance(loop.target, ast.Tuple) else [loop.target]
        tests = [f"{text(counter)} < {text(stop)}" for counter, stop in zip(counters, bounds, strict=True)]
    elif kind in ("T.serial", "T.unroll", "T.Pipelined", "range") and len(bounds) < 3:
        start, stop = ["0", *map(text, bounds)][-2:]
        tests = [f"{text(loop.target)} < {stop}", f"{text(loop.target)} >= {start}"]
    else:
        return None
    loop.body = _parsed(_block("if " + " and ".join(chooser.sample(tests, chooser.randint(1, len(tests)))), loop.body))
    return [loop]


def _in_bounds(chooser, indices, shape):
    """A condition that holds at least wherever an element lies within its tensor."""
    forms = ["{0} < {1}", "{0} < {1}", "{0} >= 0 and {0} < {1}", "0 <= {0} < {1}"]
    tests = [chooser.choice(forms).format(f"({index})", n) for index, n in zip(indices, shape, strict=True)]
    varying = [test for test, index in zip(tests, indices, strict=True) if not index.lstrip("-").isdigit()]
    return " and ".join([test for test in varying if chooser.random() < 0.8] or varying)


def _guard_of(program, chooser, node):
    if not (program.is_element(node) and program.buffer(node).scope == "global" and is_pure(node)):
        return ""
    if any(callee(call) == "T.annotate_safe_value" for call in ast.walk(program.main)):
        return ""  # a load outside the tensor may then be other than zero
    if any(n.isdigit() and int(n) >= 1 << 31 for n in map(str, program.buffer(node).shape)):
        return ""  # such an index may overflow int32, and comparing it is then unspecified
    return _in_bounds(chooser, [*map(text, subscripts(node))], program.buffer(node).shape)


def _masked(element, guard, dtype):
    zero = "0" if "float" in dtype or dtype == "int32" else f'T.cast(0, "{dtype}")'
    return f"T.if_then_else({guard}, {element}, {zero})"


def store_guard(program, site, chooser, name):
    """A store goes under a test of its tensor's bounds."""
    match site.stmt:
        case ast.Assign([target]) if is_pure(site.stmt) and (guard := _guard_of(program, chooser, target)):
            return _parsed(_block(f"if {guard}", [site.stmt]))
    return None


def load_guard(program, site, chooser, name):
    """A load from a tensor is replaced by zero outside the tensor's bounds."""
    guards = [(node, guard) for node in _scalars(program, site.stmt) if (guard := _guard_of(program, chooser, node))]
    if not guards:
        return None
    node, guard = chooser.choice(guards)
    return [_replaced(site.stmt, lambda other: other is node, _masked(text(node), guard, program.buffer(node).dtype))]


def _length(start, stop):
    """A slice's length, if it is the same for several values of the names in it."""
    difference = ast.parse(f"({stop}) - ({start})", mode="eval")
    names = sorted(names_read(difference))
    if not is_index_arithmetic(difference.body, names):
        return None
    samples = random.Random(0)
    lengths = {eval(text(difference), {name: samples.randrange(1, 1000) for name in names}) for _ in range(4)}
    return lengths.pop() if len(lengths) == 1 else None


def _axes(program, operand):
    """For each axis of a buffer or a slice, its start and its length: 0 for an index, None if it is not constant."""
    shape = program.buffer(operand).shape
    parts = subscripts(operand) if isinstance(operand, ast.Subscript) else [ast.Slice()] * len(shape)
    axes = []
    for part, extent in zip(parts, shape, strict=True):
        if isinstance(part, ast.Slice):
            start = text(part.lower) if part.lower else "0"
            axes.append((start, _length(start, text(part.upper) if part.upper else extent)))
        else:
            axes.append((text(part), 0))
    return axes


def _regions(program, operands):
    """The operands' axes, after a corner has taken the other's lengths, and the lengths above 1 that they share."""
    regions = [_axes(program, operand) for operand in operands]
    if any(length is None or start.startswith("-") for axes in regions for start, length in axes):
        return None
    for axes, other in zip(regions, regions[::-1], strict=True):
        if not any(length for _, length in axes):
            lengths = ([0] * len(axes) + [length for _, length in other if length])[-len(axes) :]
            axes[:] = [(start, length) for (start, _), length in zip(axes, lengths, strict=True)]
    shapes = {tuple(length for _, length in axes if length > 1) for axes in regions}
    return (regions, shapes.pop()) if len(shapes) == 1 and () not in shapes else None


def _loop_over(chooser, shape, name):
    """The header of a parallel loop over a shape, its first statements, and the text of each coordinate."""
    coordinates = [f"{name}_{axis}" for axis in range(len(shape))]
    if len(shape) == 1 or chooser.random() < 0.5:
        return f"for {', '.join(coordinates)} in T.Parallel({', '.join(map(str, shape))})", [], coordinates
    digits = [f"{name} // {math.prod(shape[axis + 1 :])} % {extent}" for axis, extent in enumerate(shape)]
    digits[0], digits[-1] = digits[0].partition(" %")[0], f"{name} % {shape[-1]}"
    header = f"for {name} in T.Parallel({math.prod(shape)})"
    if chooser.random() < 0.5:
        return header, [], digits
    return header, [f"{named} = {digit}" for named, digit in zip(coordinates, digits, strict=True)], coordinates


def _indices(axes, coordinates):
    rest = iter(coordinates)
    return [f"({start}) + {next(rest)}".removeprefix("(0) + ") if length > 1 else start for start, length in axes]


def as_loop(program, site, chooser, name):
    """A fill or a copy becomes a parallel loop."""
    call = site.stmt.value if isinstance(site.stmt, ast.Expr) else None
    if callee(call) not in ("T.fill", "T.clear", "T.copy") or call.keywords or site.in_parallel:
        return None
    operands = call.args[::-1] if callee(call) == "T.copy" else call.args[:1]
    buffers = [program.buffer(operand) for operand in operands]
    if not all(buffers) or not all(map(is_pure, call.args)) or any(buffer.scope == "local" for buffer in buffers):
        return None
    names = [text(getattr(operand, "value", operand)) for operand in operands]
    may_overlap = len(set(names)) < len(names) or [buffer.scope for buffer in buffers] == ["global", "global"]
    if may_overlap or not (found := _regions(program, operands)):
        return None
    header, body, coordinates = _loop_over(chooser, found[1], name)
    indices = [_indices(axes, coordinates) for axes in found[0]]
    elements = [f"{buffer}[{', '.join(place)}]" for buffer, place in zip(names, indices, strict=True)]
    value = elements[1] if len(elements) == 2 else text(call.args[1]) if len(call.args) == 2 else "0"
    is_masked = chooser.random() < 0.4
    if is_masked and buffers[-1].scope == "global" and len(buffers) == 2:
        value = _masked(value, _in_bounds(chooser, indices[1], buffers[1].shape), buffers[1].dtype)
    if chooser.random() < 0.25:
        body, value = [*body, f"{name}_value = {value}"], f"{name}_value"
    store = f"{elements[0]} = {value}"
    if is_masked and buffers[0].scope == "global":
        store = _block(f"if {_in_bounds(chooser, indices[0], buffers[0].shape)}", [store])
    return _parsed(_block(header, [*body, store]))


def choice(program, site, chooser, name):
    """A store of `T.if_then_else` becomes a store in each branch of an `if`, or the other way round."""
    match site.stmt if site.in_parallel else None:
        case ast.Assign([target], ast.Call(args=[test, a, b]) as call) if program.is_element(target):
            # The two values are brought to one type first, which a store of 64 bits would show.
            if callee(call) == "T.if_then_else" and is_pure(site.stmt) and "64" not in program.buffer(target).dtype:
                then, otherwise = ([f"{text(target)} = {text(value)}"] for value in (a, b))
                return _parsed(_block(f"if {text(test)}", then), _block("else", otherwise))
        case ast.If(test, [ast.Assign([target], a)], [ast.Assign([other], b)]) if text(target) == text(other):
            if program.is_element(target) and is_pure(site.stmt):
                a, b = (f'T.cast({text(value)}, "{program.buffer(target).dtype}")' for value in (a, b))
                return _parsed(f"{text(target)} = T.if_then_else({text(test)}, {a}, {b})")
    return None


def barrier(program, site, chooser, name):
    """All threads wait for each other before a statement. Between the halves of a numbered barrier, none could."""
    if any(callee(node) == "T.sync_threads" and node.args for node in ast.walk(program.module)):
        return None
    return [*_parsed("T.sync_threads()"), site.stmt] if site.all_threads_arrive else None


_RULES = (name_value, name_index, variable, macro, loop_guard, store_guard, load_guard, as_loop, choice, barrier)
RULES = {rule.__name__: rule for rule in _RULES}


def _apply(program, site, rule, seed):
    replacement = RULES[rule](program, site, random.Random(seed), f"{rule.rpartition('_')[2]}{seed}")
    if replacement:
        site.body[site.position : site.position + 1] = replacement
    return bool(replacement)


def respelled(source, respellings):
    """The program after each of the respellings that still applies to it."""
    for rule, line, seed in respellings:
        program = Outline(source)
        if any(_apply(program, site, rule, seed) for site in program.sites() if site.line == line):
            source = text(program.module) + "\n"
    return source


def respell(source, chooser, rules=(*RULES, "as_loop")):
    """Another spelling of a program, and the respellings that lead to it. Each rule is tried once, in any order."""
    respellings, seeds = [], chooser.sample(range(100, 1000), len(rules))
    for rule, seed in zip(chooser.sample(rules, len(rules)), seeds, strict=True):
        program, by_line = Outline(source), {}
        for site in program.sites():
            by_line.setdefault(site.line, []).append(site)
        for line in chooser.sample(list(by_line), len(by_line)):
            if any(_apply(program, site, rule, seed) for site in by_line[line]):
                source = text(program.module) + "\n"
                respellings.append(Respelling(rule, line, seed))
                break
    return source, tuple(respellings)
