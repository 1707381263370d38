"""Cases, tests and their trials."""

from sqlalchemy import Boolean, Column, Double, Index, Integer, LargeBinary, Table, Text

from runyard.kit.sql import metadata

# Those that are kept for an agent, and each test's own copy of those that it runs.
cases = Table(
    "cases",
    metadata,
    Column("id", Text, primary_key=True),
    Column("tenant", Text, nullable=False),
    # Whose words it holds, and so whose erasure removes it.
    Column("user_id", Text, nullable=False),
    Column("agent", Text, nullable=False),
    # Empty for one that is kept.
    Column("test_id", Text, nullable=False),
    Column("position", Integer, nullable=False),
    # The same in any two tests of the same case.
    Column("key", Text, nullable=False),
    # The Case, cut short.
    Column("brief", LargeBinary, nullable=False),
    # A StoredCase, which refers to payloads.
    Column("body", LargeBinary, nullable=False),
    Index("cases_by_test", "tenant", "test_id", "agent", "id"),
    Index("cases_by_user", "tenant", "user_id"),
)

tests = Table(
    "tests",
    metadata,
    Column("id", Text, primary_key=True),
    Column("tenant", Text, nullable=False),
    Column("user_id", Text, nullable=False),
    Column("agent", Text, nullable=False),
    Column("request_key", Text, unique=True),
    Column("request_hash", Text, nullable=False),
    # The Test.
    Column("brief", LargeBinary, nullable=False),
    # A TestSpec.
    Column("spec", LargeBinary, nullable=False),
    Column("owner", Text, nullable=False),
    # When its owner's lease ends. Null once the test has ended.
    Column("due_at", Double, index=True),
    Index("tests_by_tenant", "tenant", "id"),
    Index("tests_by_user", "tenant", "user_id", "id"),
    Index("tests_by_agent", "tenant", "agent", "id"),
)

# A row is written once its run has been checked.
trials = Table(
    "trials",
    metadata,
    Column("case_id", Text, primary_key=True),
    Column("of_baseline", Boolean, primary_key=True),
    Column("number", Integer, primary_key=True, autoincrement=False),
    Column("test_id", Text, nullable=False, index=True),
    # The Trial.
    Column("body", LargeBinary, nullable=False),
)
