import asyncio
import os
import sys

from tests.support.pages import blocks


async def test_the_python_example(shop, ada, model):
    env = os.environ | {"RUNYARD_URL": shop.mesh.http, "RUNYARD_API_KEY": ada.key}
    example = blocks("protocols.md", "python")[0]
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-c", example, env=env, stdout=asyncio.subprocess.PIPE
    )
    assert (await process.communicate())[0] == b"Hello there.\n"
