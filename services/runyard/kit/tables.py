"""The tables that all services share."""

from sqlalchemy import Column, Double, Index, Integer, LargeBinary, Table, Text

from runyard.kit.sql import metadata

api_keys = Table(
    "api_keys",
    metadata,
    Column("id", Text, primary_key=True),
    Column("hash", Text, nullable=False, unique=True),
    Column("tenant", Text, nullable=False),
    Column("user_id", Text, nullable=False),
    Column("role", Integer, nullable=False),
    Column("name", Text, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("expires_at", Double),
    Column("revoked_at", Double),
    Index("api_keys_by_tenant", "tenant", "id"),
)

# Whose users go by their bare names in a tenant.
first_issuers = Table(
    "first_issuers",
    metadata,
    Column("tenant", Text, primary_key=True),
    Column("issuer", Text, nullable=False),
)

audit_log = Table(
    "audit_log",
    metadata,
    Column("id", Text, primary_key=True),
    Column("tenant", Text, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("actor", Text, nullable=False),
    Column("action", Text, nullable=False),
    Column("target", Text, nullable=False),
    Column("details_json", Text, nullable=False),
    Index("audit_log_by_tenant", "tenant", "id"),
)

# The keys that seal secrets. The newest seals; any other is being retired.
data_keys = Table(
    "data_keys",
    metadata,
    Column("generation", Integer, primary_key=True, autoincrement=False),
    Column("id", LargeBinary, nullable=False),
    # The key, encrypted once under each mesh secret that is in use.
    Column("wraps", LargeBinary, nullable=False),
)

# Keys that must stay the same through every rotation.
lasting_keys = Table(
    "lasting_keys",
    metadata,
    Column("purpose", Text, primary_key=True),
    Column("sealed_keys", LargeBinary, nullable=False),
)
