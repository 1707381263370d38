"""Arithmetic from a syntax tree, in decimal, so that 0.1 + 0.2 is 0.3 and nothing takes long."""

import ast
import decimal
import math
import operator
from collections.abc import Callable
from decimal import Decimal
from typing import Annotated, Any

from pydantic import Field

from runyard.ext import ToolError, tool

MAX_LENGTH = 2000
# Every whole number below the limit is exact.
MAX_DIGITS = 200
SHOWN_DIGITS = 15
TRAPS = [decimal.Overflow, decimal.Underflow, decimal.DivisionByZero, decimal.InvalidOperation]
ARITHMETIC = decimal.Context(MAX_DIGITS, Emax=MAX_DIGITS - 1, Emin=-MAX_DIGITS, traps=TRAPS)
SIGNS = str.maketrans({"^": "**", "×": "*", "÷": "/", "−": "-", "\n": " ", "\r": " "})


def _floor_divide(left: Decimal, right: Decimal) -> Decimal:
    return (left / right).to_integral_value(decimal.ROUND_FLOOR)


def _round(number: Decimal, places: Decimal = Decimal(0)) -> Decimal:
    return number.quantize(Decimal(1).scaleb(-places), decimal.ROUND_HALF_UP)


def _factorial(number: Decimal) -> int:
    if number != int(number):
        raise ValueError
    return math.factorial(min(int(number), MAX_DIGITS))  # That much already overflows.


def _in_binary(function: Callable[..., float]) -> Callable[..., Decimal]:
    def approximate(*numbers: Decimal) -> Decimal:
        decimal.getcontext().flags[decimal.Inexact] = True
        return Decimal(repr(function(*numbers)))

    return approximate


def _power(base: Decimal, exponent: Decimal) -> Decimal:
    # A fractional power in 200 digits would take milliseconds.
    return base**exponent if exponent == int(exponent) else _in_binary(math.pow)(base, exponent)


OPERATORS: dict[type[ast.AST], Callable[..., Decimal]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: _floor_divide,
    ast.Mod: lambda left, right: left - right * _floor_divide(left, right),
    ast.Pow: _power,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "abs": abs,
    "min": min,
    "max": max,
    "round": _round,
    "floor": math.floor,
    "ceil": math.ceil,
    "sqrt": Decimal.sqrt,
    "pow": _power,
    "factorial": _factorial,
    **{
        name: _in_binary(getattr(math, name))
        for name in ("exp", "log", "log2", "log10", "sin", "cos", "tan", "asin", "acos", "atan")
    },
}
CONSTANTS = {"pi": Decimal(repr(math.pi)), "e": Decimal(repr(math.e))}


def _value(node: ast.expr, source: bytes) -> Decimal:
    match node:
        case ast.Constant(value=int() | float() as number) if not isinstance(number, bool):
            # A fraction is read from its text, which is exact.
            text = source[node.col_offset : node.end_col_offset].decode()
            return +Decimal(number if isinstance(number, int) else text)
        case ast.Name(id=name) if name in CONSTANTS:
            return CONSTANTS[name]
        case ast.UnaryOp(op=sign, operand=operand) if type(sign) in OPERATORS:
            return OPERATORS[type(sign)](_value(operand, source))
        case ast.BinOp(left=left, op=sign, right=right) if type(sign) in OPERATORS:
            return +OPERATORS[type(sign)](_value(left, source), _value(right, source))
        case ast.Call(func=ast.Name(id=name), args=arguments, keywords=[]) if name in FUNCTIONS:
            return +Decimal(FUNCTIONS[name](*(_value(argument, source) for argument in arguments)))
    raise SyntaxError


@tool(effect="read", tenants=["*"])
async def calculator(expression: Annotated[str, Field(max_length=MAX_LENGTH)]) -> str:
    """Works out an arithmetic expression exactly.

    Args:
        expression: Such as (2 + 3) * 4.5 or sqrt(2) ** 3.
    """
    source = expression.translate(SIGNS).strip()
    try:
        with decimal.localcontext(ARITHMETIC) as context:
            result = _value(ast.parse(source, mode="eval").body, source.encode())
            if context.flags[decimal.Inexact]:
                context.prec = max(SHOWN_DIGITS, min(result.adjusted() + 3, 2 * SHOWN_DIGITS))
            return f"{result.normalize() + 0:f}"
    except ZeroDivisionError:
        raise ToolError("Division by zero.") from None
    except (decimal.Overflow, decimal.Underflow, OverflowError):
        raise ToolError(f"A number is too large or too small: the limit is {MAX_DIGITS} digits.") from None
    except (ArithmeticError, ValueError, TypeError):
        raise ToolError("That has no value: check what each operator and function is given.") from None
    except (RecursionError, MemoryError):
        raise ToolError("The expression nests too deeply.") from None
    except SyntaxError:
        allowed = ", ".join([*CONSTANTS, *FUNCTIONS])
        raise ToolError(f"Not arithmetic. Use plain numbers, ( ) + - * / // % ** and {allowed}.") from None
