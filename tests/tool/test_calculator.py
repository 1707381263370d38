from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runyard.ext import ToolError
from runyard.tool.builtin.calculator import calculator


async def calculate(expression):
    return await calculator.run({"expression": expression}, None)


@pytest.mark.parametrize(
    ("expression", "value"),
    {
        " (2 + 3) * 4.5\n": "22.5",
        "0.1 + 0.2": "0.3",
        "10 / 4": "2.5",
        "100 * 10": "1000",
        "1 / 3": "0.333333333333333",
        "floor(10 / 3 * 3)": "10",
        "round(1000 * (1 + 0.05 / 365) ** 3650, 2)": "1648.66",
        "exp(100)": "2.68811714181614e+43",
        "(-1) ** 10 ** 100": "1",
        "2 ^ 3 × 2 − 1": "15",
        "2 ** 100": str(2**100),
        "9007199254740993 + 0.5": "9007199254740993.5",
        "-7 // 2": "-4",
        "-7 % 3": "2",
        "-0.0 * 1": "0",
        "sqrt(2) ** 2": "2",
        "9 ** 0.5": "3",
        "round(2.675, 2)": "2.68",
        "round(1234, -2)": "1200",
        "max(1, 2) + factorial(5) + log(e)": "123",
        "1e3 + 1_000": "2000",
    }.items(),
)
async def test_values(expression, value):
    assert await calculate(expression) == value


@pytest.mark.parametrize(
    ("expression", "words"),
    {
        "9**9**9": "too large",
        "factorial(10**100)": "too large",
        "1e999999999999999999999": "too large",
        "1/0": "zero",
        "0 ** -1": "zero",
        "sqrt(-1)": "no value",
        "1,000 + 1": "Not arithmetic",
        "5 # 3": "Not arithmetic",
        "__import__('os')": "Not arithmetic",
        "(1).real": "Not arithmetic",
        "True + 1": "Not arithmetic",
        "-" * 1999 + "1": "deeply",
        "1" * 2001: "2000",
    }.items(),
    ids=lambda text: text[:20],
)
async def test_refusals(expression, words):
    with pytest.raises(ToolError, match=words):
        await calculate(expression)


PIECES = [*"0129.e+-*/%^(),\0 ", "**", "//", "999", "round(", "factorial(", "log(", "sqrt(", "min(", "exp(", "pi"]


@given(st.lists(st.sampled_from(PIECES), max_size=8).map("".join))
async def test_anything_gives_a_number_or_a_reason(expression):
    try:
        assert Decimal(await calculate(expression)).is_finite()
    except ToolError as error:
        assert str(error)
