"""Arithmetic from a syntax tree, in fractions, so that 0.1 + 0.2 is 0.3, and bounded, so that nothing takes long."""

import ast
import decimal
import math
import operator
from collections.abc import Callable
from fractions import Fraction
from typing import Annotated, Any

from pydantic import Field

from runyard.ext import ToolError, tool

# A float is a number that is no longer exact.
Number = Fraction | float

MAX_LENGTH = 2000
MAX_DIGITS = 1000
MAX_BITS = math.ceil(MAX_DIGITS * math.log2(10))
SHOWN_DIGITS = 15
# `#` would start a comment, and hide the rest.
SIGNS = str.maketrans({"^": "**", "×": "*", "÷": "/", "−": "-", "\n": " ", "\r": " ", "#": "?"})


def _bits(number: Fraction) -> int:
    return max(abs(number.numerator), number.denominator).bit_length()


def _whole(number: Number) -> int:
    if number != int(number):
        raise ValueError
    if abs(int(number)) > MAX_DIGITS:
        raise OverflowError
    return int(number)


def _power(base: Number, exponent: Number) -> Number:
    if isinstance(base, Fraction) and exponent == int(exponent) and (_bits(base) - 1) * abs(int(exponent)) <= MAX_BITS:
        return base ** int(exponent)
    return math.pow(base, exponent)


def _round(number: Number, places: Number = 0) -> Number:
    """Halves go away from zero, as on paper."""
    scale = Fraction(10) ** _whole(places)
    return math.floor(abs(Fraction(number)) * scale + Fraction(1, 2)) / scale * (-1 if number < 0 else 1)


OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: _power,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
FROM_MATH = ("floor", "ceil", "sqrt", "exp", "log", "log2", "log10", "sin", "cos", "tan", "asin", "acos", "atan")
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "abs": abs,
    "min": min,
    "max": max,
    "round": _round,
    "pow": _power,
    "factorial": lambda number: math.factorial(_whole(number)),
    **{name: getattr(math, name) for name in FROM_MATH},
}
CONSTANTS = {"pi": math.pi, "e": math.e}


def _value(node: ast.expr, source: bytes) -> Number:
    value: Number
    match node:
        case ast.Constant(value=float() as number) if 0 < number < math.inf:
            # Python has rounded it, but its text is exact.
            value = Fraction(source[node.col_offset : node.end_col_offset].decode())
        case ast.Constant(value=int() | float() as number) if not isinstance(number, bool):
            value = int(number)
        case ast.Name(id=name) if name in CONSTANTS:
            value = CONSTANTS[name]
        case ast.UnaryOp(op=sign, operand=operand) if type(sign) in OPERATORS:
            value = OPERATORS[type(sign)](_value(operand, source))
        case ast.BinOp(left=left, op=sign, right=right) if type(sign) in OPERATORS:
            value = OPERATORS[type(sign)](_value(left, source), _value(right, source))
        case ast.Call(func=ast.Name(id=name), args=arguments, keywords=[]) if name in FUNCTIONS:
            value = FUNCTIONS[name](*(_value(argument, source) for argument in arguments))
        case _:
            raise SyntaxError
    if not isinstance(value, float) and _bits(exact := Fraction(value)) <= MAX_BITS:
        return exact
    if not math.isfinite(value):
        raise OverflowError
    return float(value)


def _shown(number: Number) -> str:
    if isinstance(number, float):
        return f"{number + 0:.{SHOWN_DIGITS}g}"
    whole_digits = len(str(abs(int(number))))
    context = decimal.Context(whole_digits + 2 * SHOWN_DIGITS)
    result = context.divide(number.numerator, number.denominator)
    if context.flags[decimal.Inexact]:
        result = result.normalize(decimal.Context(max(SHOWN_DIGITS, whole_digits + 2)))
    return f"{result:f}"


@tool(effect="read", tenants=["*"])
async def calculator(expression: Annotated[str, Field(max_length=MAX_LENGTH)]) -> str:
    """Works out an arithmetic expression.

    Args:
        expression: Such as (2 + 3) * 4.5 or sqrt(2) ** 3.
    """
    source = expression.translate(SIGNS).strip()
    try:
        return _shown(_value(ast.parse(source, mode="eval").body, source.encode()))
    except ZeroDivisionError:
        raise ToolError("Division by zero.") from None
    except OverflowError:
        raise ToolError(f"A number is too large: the limit is {MAX_DIGITS} digits, or 1e308 where not exact.") from None
    except (ValueError, TypeError):
        raise ToolError("That has no value: check what each operator and function is given.") from None
    except (RecursionError, MemoryError):
        raise ToolError("The expression nests too deeply.") from None
    except SyntaxError:
        allowed = ", ".join([*CONSTANTS, *FUNCTIONS])
        raise ToolError(f"Not arithmetic. Use plain numbers, ( ) + - * / // % ** and {allowed}.") from None
