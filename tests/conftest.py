import gc
import os
from contextlib import AsyncExitStack

import pytest
from hypothesis import settings

from tests.support import servers
from tests.support.mesh import running_mesh
from tests.support.provider import ScriptedProvider

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    """As `runyard serve` does. Otherwise the collector walks every imported module again and again."""
    gc.freeze()
    gc.set_threshold(50_000, 10, 10)


def pytest_configure():
    """A developer's own keys and settings must never reach a test."""
    for name in list(os.environ):
        if name.startswith(("RUNYARD_", "OTEL_")) or (name.endswith("_API_KEY") and "LIVE_TESTS" not in os.environ):
            del os.environ[name]


@pytest.fixture(scope="session")
def postgres():
    with servers.Postgres() as server:
        yield server


@pytest.fixture(scope="session")
def redis():
    with servers.Redis() as server:
        yield server


@pytest.fixture
def cluster(postgres, redis):
    """Settings for an empty PostgreSQL database and an empty Redis."""
    redis.flush()
    return {"database_url": postgres.scratch_database(), "redis_url": redis.url}


@pytest.fixture(params=["sqlite", "postgres"])
def stores(request):
    """Runs a test on both kinds of store: `await start_mesh(**stores)`."""
    return request.getfixturevalue("cluster") if request.param == "postgres" else {}


@pytest.fixture
async def provider():
    async with ScriptedProvider() as scripted:
        yield scripted


@pytest.fixture
async def start_mesh(tmp_path):
    """Starts services in this process, on real ports. Meshes of one test share a data folder."""
    async with AsyncExitStack() as stack:

        async def start(*services, **settings):
            settings.setdefault("data_dir", tmp_path / "data")
            return await stack.enter_async_context(running_mesh(*services, **settings))

        yield start
