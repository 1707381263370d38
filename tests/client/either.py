import asyncio
import inspect

from runyard.client import Client


class Either:
    """Lets one test drive both clients: a blocking call goes to a thread."""

    def __init__(self, client):
        self.client = client

    def __getattr__(self, name):
        async def drive(*args, into=None, **kwargs):
            method = getattr(self.client, name)
            if isinstance(self.client, Client):
                result = await asyncio.to_thread(method, *args, **kwargs)
                return await asyncio.to_thread(into.extend, result) if into is not None else result
            result = method(*args, **kwargs)
            if inspect.isawaitable(result):
                return await result
            async for item in result:
                into.append(item)
            return None

        return drive
