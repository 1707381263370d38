from contextlib import AsyncExitStack

import pytest

from runyard.client import AsyncClient, Client
from tests.client.either import Either


@pytest.fixture(params=[Client, AsyncClient])
async def connect(request):
    async with AsyncExitStack() as stack:

        def make(*args, **kwargs):
            either = Either(request.param(*args, **kwargs))
            stack.push_async_callback(either.close)
            return either

        yield make
