"""The peers' tool."""


async def calculator(expression: str) -> str:
    """Works out an arithmetic expression."""
    return str(sum(map(int, expression.split("+"))))
