from tests.agents.conftest import admin, member, rig, tenant  # noqa: F401
