"""A provider for any program that reads a prompt on standard input and writes an answer. It calls no tools."""

import asyncio

from runyard.ext import Endpoint, Fault, ModelCall, Provider, ProviderError
from runyard.v1.message_pb2 import SPEAKER_ASSISTANT, Message, Part
from runyard.v1.router_pb2 import STOP_REASON_END, Completion


class CommandClient:
    def __init__(self, endpoint: Endpoint) -> None:
        self._command: list[str] = endpoint.options.get("command", [])

    async def generate(self, call: ModelCall) -> Completion:
        if not self._command:
            raise ProviderError(Fault.REJECTED, "set `options.command` for this provider")
        parts = [part.text or part.tool_result.result for message in call.request.messages for part in message.parts]
        prompt = "\n\n".join(filter(None, [call.request.instructions, *parts]))
        pipe = asyncio.subprocess.PIPE
        process = await asyncio.create_subprocess_exec(*self._command, stdin=pipe, stdout=pipe)
        try:
            output, _ = await process.communicate(prompt.encode())
        finally:
            if process.returncode is None:
                process.kill()
        if process.returncode:
            raise ProviderError(Fault.UNAVAILABLE, f"{self._command[0]} exited with {process.returncode}")
        call.write(text := output.decode(errors="replace"))
        answer = Message(speaker=SPEAKER_ASSISTANT, parts=[Part(text=text)])
        return Completion(message=answer, stop_reason=STOP_REASON_END)

    async def close(self) -> None:
        """Nothing stays open between calls."""


COMMAND = Provider("command", CommandClient, free=True)
