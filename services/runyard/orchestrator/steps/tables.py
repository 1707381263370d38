"""What steps keep apart from the log: a run's tokens, and what it leaves for the next in its conversation."""

from sqlalchemy import Boolean, Column, Integer, LargeBinary, Table, Text

from runyard.kit.sql import metadata

# Writes of unknown outcome that nobody has settled as done.
doubts = Table(
    "doubts",
    metadata,
    # Derived from the conversation, the tool and the arguments.
    Column("id", Text, primary_key=True),
    Column("run_id", Text, nullable=False, index=True),
    Column("call_id", Text, nullable=False),
    Column("attempt", Integer, nullable=False),
)

# Turns of runs that ended while the memory service was down.
pending_turns = Table(
    "pending_turns",
    metadata,
    Column("run_id", Text, primary_key=True),
    Column("tenant", Text, nullable=False),
    Column("user_id", Text, nullable=False),
    Column("conversation_id", Text, nullable=False),
    Column("turn", Integer, nullable=False),
    Column("packed_request", LargeBinary, nullable=False),
)

# The tokens that a run was given for its tools. They go in the commit that ends it.
run_tokens = Table(
    "run_tokens",
    metadata,
    Column("run_id", Text, primary_key=True),
    Column("credential", Text, primary_key=True),
    Column("sealed_token", LargeBinary, nullable=False),
    # A call that carried it ended in need of another.
    Column("refused", Boolean, nullable=False),
)
