"""All that it takes to make both agents durable."""

from support import Customer, careful, generous

from runyard.ext import Extension
from runyard.ext.pydantic_ai import durable

extension = Extension(
    "shop",
    agents=[
        durable(agent, name=name, effects={"lookup": "read"}, deps=lambda call: Customer(call.user))
        for name, agent in {"generous": generous, "careful": careful}.items()
    ],
)
