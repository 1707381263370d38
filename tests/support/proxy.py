"""A TCP relay on loopback that can lose replies and cut connections."""

import asyncio
from contextlib import suppress


class Proxy:
    def __init__(self, port):
        self._target = port
        self._writers = set()
        self.losing_replies = False

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._relay, "127.0.0.1", 0)
        self.address = f"127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *_):
        self._server.close()
        self.cut()

    def cut(self):
        self.losing_replies = False
        for writer in self._writers:
            writer.transport.abort()

    async def _relay(self, reader, writer):
        with suppress(OSError, asyncio.CancelledError):
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self._target)
            await asyncio.gather(self._copy(reader, far_writer), self._copy(far_reader, writer, replies=True))
        writer.close()

    async def _copy(self, reader, writer, replies=False):
        self._writers.add(writer)
        with suppress(OSError):
            while (data := await reader.read(65536)) and not writer.is_closing():
                if not (replies and self.losing_replies):
                    writer.write(data)
                    await writer.drain()
        self._writers.discard(writer)
        writer.close()
