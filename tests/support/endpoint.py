"""An HTTP tool on loopback that counts what reaches it."""

import asyncio
import inspect
from collections import Counter
from dataclasses import dataclass, field

from tests.support.provider import HttpServer


@dataclass
class Reply:
    body: str | bytes | dict = "done"
    status: int = 200
    headers: dict = field(default_factory=dict)
    # Wait for this event before answering.
    hold: asyncio.Event | None = None
    # Drop the connection instead of answering.
    sever: bool = False


class ToolEndpoint(HttpServer):
    """`script` is a list of replies or bodies, used up in order, or a function from a request to one."""

    def __init__(self, script=None, port=0):
        super().__init__(port)
        self.script = script or []

    def tool(self, name="refund", **settings):
        """An entry for `tools.http`."""
        return {"name": name, "description": f"The {name} tool.", "url": f"{self.url}/{name}", **settings}

    @property
    def arguments(self):
        return [request.json for request in self.received]

    @property
    def counts(self):
        """Requests by idempotency key."""
        return Counter(request.headers.get("idempotency-key") for request in self.received)

    async def respond(self, request, writer):
        if callable(self.script):
            reply = self.script(request)
            reply = await reply if inspect.isawaitable(reply) else reply
        else:
            reply = self.script.pop(0) if self.script else Reply()
        reply = reply if isinstance(reply, Reply) else Reply(reply)
        if reply.hold:
            await reply.hold.wait()
        if reply.sever:
            writer.close()
        else:
            self.send(writer, reply.status, reply.body, headers=reply.headers)
