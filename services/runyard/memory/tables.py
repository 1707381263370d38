"""The memory service's tables."""

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Double,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    Table,
    Text,
    false,
    text,
)

from runyard.kit.sql import metadata

conversations = Table(
    "conversations",
    metadata,
    # Derived from the tenant, user and id, so a lookup by key cannot reach another's conversation.
    Column("key", Text, primary_key=True),
    Column("tenant", Text, nullable=False),
    Column("owner", Text, nullable=False),
    Column("id", Text, nullable=False),
    Column("title", Text, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("updated_at", Double, nullable=False),
    Column("message_count", BigInteger, nullable=False),
    Column("text_bytes", BigInteger, nullable=False),
    Column("attached_bytes", BigInteger, nullable=False),
    # The summary and `recapped`, a packed Recap of the messages that stay beside it, stand for this many messages.
    Column("summary_through", BigInteger, nullable=False, server_default="0"),
    Column("summary", Text, nullable=False, server_default=""),
    Column("recapped", LargeBinary),
    # Retention has taken this many messages, and the oldest turn that is left was added at `oldest_at`.
    Column("pruned_through", BigInteger, nullable=False, server_default="0"),
    Column("oldest_at", Double, nullable=False, server_default="0", index=True),
    Index("conversations_by_user", "tenant", "owner", "updated_at", "key"),
)

# So that a run which was unfinished at the time does not bring its conversation back. A key says nothing of its user.
deleted_conversations = Table(
    "deleted_conversations",
    metadata,
    Column("key", Text, primary_key=True),
    Column("deleted_at", Double, nullable=False),
)

# Each turn notes its conversation's running totals, so that a page is a range of one index.
turns = Table(
    "turns",
    metadata,
    Column("conversation", ForeignKey(conversations.c.key, ondelete="CASCADE"), primary_key=True),
    Column("through", BigInteger, primary_key=True),
    Column("run_id", Text, nullable=False),
    Column("text_through", BigInteger, nullable=False),
    Column("attached_before", BigInteger, nullable=False),
    # A Turn with its figures alone, which outlast retention.
    Column("record", LargeBinary, nullable=False),
    # Three packed Turns: its messages without attachments' data; with it, if there is any; and its writes, if any.
    Column("body", LargeBinary, nullable=False),
    Column("with_attachments", LargeBinary),
    Column("writes", LargeBinary),
    Column("unknown_outcome", Boolean, nullable=False, server_default=false()),
    Index("turns_by_run", "conversation", "run_id", unique=True),
)
_wrote = turns.c.writes.is_not(None)
Index(
    "turns_that_wrote",
    *turns.c["conversation", "unknown_outcome", "through"],
    sqlite_where=_wrote,
    postgresql_where=_wrote,
)

memories = Table(
    "memories",
    metadata,
    Column("id", Text, primary_key=True),
    Column("tenant", Text, nullable=False),
    Column("user_id", Text, nullable=False),
    Column("kind", Integer, nullable=False),
    Column("conversation_id", Text, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("redact_pii", Boolean, nullable=False),
    # Set while the search index may disagree with this row: when to try again.
    Column("due_at", Double),
    # Empty once deleted. The row stays until the index has let go too.
    Column("text", Text, nullable=False),
    Index("memories_by_user", "tenant", "user_id", "created_at", "id"),
    Index(
        "memories_due", "due_at", sqlite_where=text("due_at IS NOT NULL"), postgresql_where=text("due_at IS NOT NULL")
    ),
)
