"""Cutting a failing program down.

Leaving statements out keeps every value within its bound. What else could make the rest illegal, such as a tile
that is no longer filled, the interpreter reports, and that counts as a different failure.
"""

import ast
import copy


def _kernel(module):
    return next(node for node in module.body if isinstance(node, ast.FunctionDef))


def _bodies(module):
    nodes = ast.walk(_kernel(module))
    return [body for node in nodes for name in ("body", "orelse") if isinstance(body := getattr(node, name, 0), list)]


def _names(node):
    return {name.id for name in ast.walk(node) if isinstance(name, ast.Name) and isinstance(name.ctx, ast.Load)}


def _tidied(module):
    """The text, without the allocations, parameters and sizes that nothing uses."""
    kernel = _kernel(module)
    used = set().union(*map(_names, kernel.body))
    for body in _bodies(module):
        allocations = [s for s in body if isinstance(s, ast.Assign) and "T.alloc_" in ast.unparse(s.value)]
        idle = [stmt for stmt in allocations if stmt.targets[0].id not in used]
        body[:] = [stmt for stmt in body if stmt not in idle] or [ast.Pass()] * bool(body)
    kernel.args.args = [arg for arg in kernel.args.args if arg.arg in used]
    used |= _names(kernel.args)
    for stmt in [stmt for stmt in module.body if isinstance(stmt, ast.Assign)]:
        if isinstance(stmt.value, ast.Dict):
            table = {key: value for key, value in ast.literal_eval(stmt.value).items() if key in used}
            stmt.value = ast.parse(repr(table), mode="eval").body
        elif stmt.targets[0].id not in used:
            module.body.remove(stmt)
    return ast.unparse(module) + "\n"


def _edited(module, number, start, stop, unwrap):
    """A copy without some statements of one body. With `unwrap`, a branch leaves its own body behind."""
    module = copy.deepcopy(module)
    body = _bodies(module)[number]
    body[start:stop] = body[start].body if unwrap else [ast.Pass()] * (stop - start == len(body))
    return module


def shrink(source, still_fails):
    """A smaller program for which `still_fails(source)` holds."""
    module, size = ast.parse(source), None
    while size != (size := len(ast.unparse(module))):
        number = 0
        while number < len(_bodies(module)):
            for width, unwrap in ((4, False), (1, False), (1, True)):
                stop = len(_bodies(module)[number])
                while stop >= width:
                    last = _bodies(module)[number][stop - 1]
                    if isinstance(last, ast.If) if unwrap else _is_worth_dropping(last):
                        smaller = _edited(module, number, stop - width, stop, unwrap)
                        if still_fails(_tidied(copy.deepcopy(smaller))):
                            module = smaller
                    stop -= width
            number += 1
    return _tidied(module)


def _is_worth_dropping(stmt):
    return not isinstance(stmt, ast.Pass) and not (isinstance(stmt, ast.Assign) and "T.alloc_" in ast.unparse(stmt))
