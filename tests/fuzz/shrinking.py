"""Cuts a program down to the statements that its fault needs."""

import ast
import re

from fuzz.reference import UndefinedResult, evaluate


def _tidied(source):
    """Without the parameters and allocations that nothing uses."""
    lines = source.splitlines()

    def is_idle(line):
        declared = re.match(r" *(\w+)(: T\.| = T\.(alloc_|dynamic))", line)
        return declared and len(re.findall(rf'(?<!")\b{declared[1]}\b', source)) == 1

    return "".join(f"{line}\n" for line in lines if not is_idle(line))


def _cuts(source):
    """Each way to drop a statement, or a block's heading, from the last line to the first."""
    lines = source.splitlines(keepends=True)
    (kernel,) = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.With))
    nodes = [node for top in kernel.body for node in ast.walk(top) if isinstance(node, ast.stmt)]
    for node in sorted(nodes, key=lambda node: (-node.end_lineno, node.lineno)):
        before, after = lines[: node.lineno - 1], lines[node.end_lineno :]
        yield node.end_lineno, "".join(before + after)
        if isinstance(node, ast.For | ast.If) and "Parallel" not in lines[node.lineno - 1]:
            body = [line[4:] for line in lines[node.lineno : node.body[-1].end_lineno]]
            if isinstance(node, ast.For):
                body = [re.sub(rf"\b{node.target.id}\b", "1", line) for line in body]
            yield node.end_lineno, "".join(before + body + after)


def _is_defined(source):
    try:
        evaluate(source)
    except (UndefinedResult, SyntaxError, NameError):
        return False
    return True


def shrink(source, still_fails):
    untried = source.count("\n")
    while True:
        for line, smaller in _cuts(source):
            if line <= untried and _is_defined(smaller) and still_fails(_tidied(smaller)):
                source, untried = smaller, line - (source.count("\n") - smaller.count("\n"))
                break
        else:
            return _tidied(_tidied(source))
