"""With `redact_pii`, finds the values of placeholders that reached a tool call by way of some model's text."""

import re
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing

from runyard.kit.messages import PLACEHOLDER_PATTERN
from runyard.orchestrator.steps.base import Means
from runyard.orchestrator.steps.rereading import stored_turns
from runyard.v1.message_pb2 import Message
from runyard.v1.router_pb2 import RestoreArgumentsRequest

PLACEHOLDER = re.compile(PLACEHOLDER_PATTERN)
# A model may drop the brackets, but without them `VIP_membership` looks the same.
SURE_PLACEHOLDER = re.compile(rf"\[{PLACEHOLDER_PATTERN}]")


async def restored(means: Means, arguments: str) -> str:
    async with aclosing(_seen(means)) as batches:
        while PLACEHOLDER.search(arguments) and (batch := await anext(batches, None)) is not None:
            if texts := list(filter(None, batch)):
                request = RestoreArgumentsRequest(arguments_json=arguments, texts=texts)
                arguments = (await means.call(means.peers.router.RestoreArguments, request)).arguments_json
    return arguments


async def _seen(means: Means) -> AsyncGenerator[list[str], None]:
    """What the run's models may have read, a message's worth at a time, and last what a summary stands for."""
    spec = means.spec
    yield [spec.request.input, *(agent.instructions for agent in spec.agents.values())]
    for entry in list(means.run.log.entries):
        event = entry.event
        said = [event.wait.approval.note, event.wait.approval.edited_arguments_json, event.run_steered.input]
        yield [event.tool_finished.result, event.wait.answer_json, *said, *_texts(entry.messages)]
    async with aclosing(stored_turns(means)) as pages:
        async for messages in pages:
            yield _texts(messages)


def _texts(messages: Iterable[Message]) -> list[str]:
    parts = (part for message in messages for part in message.parts)
    return [part.text or part.reference.text or part.tool_result.result for part in parts]
