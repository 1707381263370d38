"""What one run's steps leave for the next in its conversation."""

from sqlalchemy import Column, Integer, LargeBinary, Table, Text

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
