"""Python's arithmetic without `eval`, in bounded time and memory."""

import ast
import operator
from collections.abc import Callable
from typing import Any

MAX_LENGTH = 20_000
MAX_BITS = 65_536
"""For intermediate integers. A result must fit a float, which ends at 1,024 bits."""

_UNARY: dict[type, Callable[[Any], Any]] = {ast.UAdd: operator.pos, ast.USub: operator.neg}
_BINARY: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Pow: operator.pow,
}


def evaluate(expression: object) -> Any:
    """The value of a text made of digits, spaces and `+-*/().`. Failures have Python's own wording."""
    if not isinstance(expression, str):
        raise TypeError("eval() arg 1 must be a string, bytes or code object")
    if len(expression) > MAX_LENGTH:
        raise ValueError(f"the expression is longer than {MAX_LENGTH} characters")
    return _value(ast.parse(expression.lstrip(" "), "<string>", "eval").body)


def _value(node: ast.expr) -> Any:
    match node:
        case ast.Constant(value):
            return value
        case ast.UnaryOp(sign, operand):
            return _UNARY[type(sign)](_value(operand))
        case ast.BinOp():
            return _chain(node)
        case ast.Tuple():  # With no commas allowed, it is `()`.
            return ()
        case ast.Call(callee, arguments):  # A missing `*`, as in `2(3+4)`.
            kind = type(_value(callee)).__name__
            for argument in arguments:
                _value(argument)
            raise TypeError(f"'{kind}' object is not callable")
    raise SyntaxError("invalid syntax")


def _chain(node: ast.expr) -> Any:
    """Walk `a + b + c ...` in a loop, since a long sum nests deeper than Python recurses."""
    steps = []
    while isinstance(node, ast.BinOp):
        steps.append(node)
        node = node.left
    value = _value(node)
    for step in reversed(steps):
        operand = _value(step.right)
        if isinstance(value, int) and isinstance(operand, int) and _least_bits(step.op, value, operand) > MAX_BITS:
            raise OverflowError("int too large to convert to float")
        value = _BINARY[type(step.op)](value, operand)
    return value


def _least_bits(operation: ast.operator, left: int, right: int) -> int:
    if isinstance(operation, ast.Pow):
        return max(0, left.bit_length() - 1) * right
    return left.bit_length() + right.bit_length() - 1 if isinstance(operation, ast.Mult) and left and right else 0
