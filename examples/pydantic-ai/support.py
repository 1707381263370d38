"""The agent that you already have. It knows nothing of Runyard."""

from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel
from pydantic_ai import Agent, ModelRetry, RunContext

ORDERS = {
    7: {"customer": "ann", "euros": 40, "state": "lost"},
    8: {"customer": "ann", "euros": 90, "state": "on its way"},
}
BOOKS = Path("refunds.txt")


@dataclass
class Customer:
    name: str


class Reply(BaseModel):
    message: str
    refunded: bool


def lookup(ctx: RunContext[Customer], order: int) -> dict:
    """Gives one of the customer's orders."""
    if order not in ORDERS or ORDERS[order]["customer"] != ctx.deps.name:
        raise ModelRetry(f"{ctx.deps.name} has no order {order}.")
    return ORDERS[order]


def refund(ctx: RunContext[Customer], order: int) -> str:
    """Pays an order back."""
    euros = lookup(ctx, order)["euros"]
    with BOOKS.open("a") as books:
        books.write(f"{ctx.deps.name} {order} {euros}\n")
    return f"Paid {euros} euros."


def support_agent(instructions: str) -> Agent[Customer, Reply]:
    return Agent(
        "openai:gpt-5",
        defer_model_check=True,
        deps_type=Customer,
        output_type=Reply,
        tools=[lookup, refund],
        instructions=instructions,
    )


generous = support_agent("Look the order up. Refund it if the customer asks.")
careful = support_agent("Look the order up. Refund it only if it is lost.")
