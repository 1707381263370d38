import asyncio
import subprocess

from runyard.v1.run_pb2 import APPROVAL_KIND_UNKNOWN_OUTCOME
from tests.support.endpoint import ToolEndpoint
from tests.support.mesh import eventually
from tests.support.pages import blocks
from tests.support.provider import Turn, call
from tests.support.runs import apply, create, pending
from tests.support.servers import tool


async def test_after_the_manuals_statement_a_run_asks_before_it_writes(start_mesh, cluster, provider):
    provider.script = [Turn("One moment.", hold=asyncio.Event()), call("refund")]
    async with ToolEndpoint() as shop:
        settings = provider.settings | cluster | {"tools": {"http": [shop.tool(approval="none")]}}
        settings["auth"] = {"admin_key": "root key", "mesh_secret": "mesh secret"}
        mesh = await start_mesh(**settings)
        await apply(mesh, name="shop", tools=["refund"])
        run = await create(mesh, agent="shop")
        await eventually(lambda: provider.received)
        await mesh.stop()
        subprocess.run([tool("psql"), cluster["database_url"], "-c", *blocks("deployment.md", "sql")], check=True)
        [approval] = await pending(await start_mesh(**settings), run)
        assert (approval.kind, shop.received) == (APPROVAL_KIND_UNKNOWN_OUTCOME, [])
