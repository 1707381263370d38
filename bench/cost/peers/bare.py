"""The floor: a loop over the `openai` SDK's typed stream, with no server and no storage."""

import asyncio
import json

from openai import AsyncOpenAI

from bench.cost.load import INSTRUCTIONS, take_orders
from bench.cost.peers.tools import calculator

PARAMETERS = {"type": "object", "properties": {"expression": {"type": "string"}}, "required": ["expression"]}
TOOL = {"name": "calculator", "description": calculator.__doc__, "parameters": PARAMETERS}
client = AsyncOpenAI()


async def stream(text):
    messages = [{"role": "system", "content": INSTRUCTIONS}, {"role": "user", "content": text}]
    while True:
        calls = {}
        async for chunk in await client.chat.completions.create(
            model="scripted", messages=messages, tools=[{"type": "function", "function": TOOL}], stream=True
        ):
            for choice in chunk.choices:
                yield choice.delta.content
                for part in choice.delta.tool_calls or ():
                    new = {"id": part.id, "type": "function", "function": {"name": part.function.name, "arguments": ""}}
                    calls.setdefault(part.index, new)["function"]["arguments"] += part.function.arguments
        if not calls:
            return
        messages.append({"role": "assistant", "tool_calls": list(calls.values())})
        for call in calls.values():
            result = await calculator(**json.loads(call["function"]["arguments"]))
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})


asyncio.run(take_orders(stream))
