import itertools

import pytest

from tests.strategies.rig import running_rig

_tenants = itertools.count()


@pytest.fixture(scope="module", params=["sqlite", "postgres"])
async def rig(request, tmp_path_factory):
    stores = {"database_url": request.getfixturevalue("postgres").new_database()} if request.param == "postgres" else {}
    async with running_rig(tmp_path_factory.mktemp("data"), limits={"member_depth": 3}, **stores) as rig:
        yield rig


@pytest.fixture
def tenant():
    return f"tenant{next(_tenants)}"


@pytest.fixture
async def admin(rig, tenant):
    """The admin of a tenant that no other test uses."""
    rig.reset().provider.script = lambda body: body["messages"][0]["content"].partition("\n\nToday is")[0]
    return await rig.mesh.user("ada", "admin", tenant)


@pytest.fixture
async def member(rig, tenant):
    return await rig.mesh.user("max", "member", tenant)
