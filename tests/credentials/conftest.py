import pytest

from tests.credentials.issuer import StrictIssuer
from tests.support.endpoint import Reply, ToolEndpoint
from tests.support.provider import call
from tests.support.runs import apply


@pytest.fixture
async def issuer():
    async with StrictIssuer() as server:
        yield server


@pytest.fixture
async def shop(issuer):
    """It takes the issuer's live tokens, and any that starts with `good`. It echoes what it was sent."""

    def answer(request):
        token = request.headers.get("authorization", "").removeprefix("Bearer ")
        return f"paid with {token}" if token.startswith("good") or token in issuer.live else Reply(token, status=401)

    async with ToolEndpoint(answer) as endpoint:
        yield endpoint


@pytest.fixture
def start_shop(start_mesh, provider, shop):
    """A mesh whose agent `clerk` calls `refund` once, with the credential `shop`."""

    async def start(credential, *more_tools, approval="none", **settings):
        provider.by_turn(call("refund"), "done")
        tools = [shop.tool(credential="shop", approval=approval), *more_tools]
        mesh = await start_mesh(
            **provider.settings, credentials={"shop": credential}, tools={"http": tools}, **settings
        )
        await apply(mesh, name="clerk", tools=[tool["name"] for tool in tools])
        return mesh

    return start
