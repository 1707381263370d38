"""SQL is the truth: the vector index holds no text, and a hit counts only if its revision is a document's."""

from sqlalchemy import BigInteger, Boolean, Column, Double, Index, Integer, LargeBinary, Table, Text, text

from runyard.kit.sql import metadata

collections = Table(
    "collections",
    metadata,
    # Derived from the tenant, user and name.
    Column("id", Text, primary_key=True),
    Column("tenant", Text, nullable=False),
    Column("user_id", Text, nullable=False),
    Column("name", Text, nullable=False),
    Column("shared", Boolean, nullable=False),
    Index("collections_by_user", "tenant", "user_id"),
    Index(
        "shared_collections",
        "tenant",
        "name",
        unique=True,
        sqlite_where=text("shared = 1"),
        postgresql_where=text("shared"),
    ),
)

documents = Table(
    "documents",
    metadata,
    Column("collection_id", Text, primary_key=True),
    Column("name", Text, primary_key=True),
    Column("revision", Text, nullable=False, unique=True),
    Column("index_name", Text, nullable=False),
    Column("sha256", Text, nullable=False),
    Column("size_bytes", BigInteger, nullable=False),
    Column("chunks", Integer, nullable=False),
    Column("metadata_json", Text, nullable=False),
    Column("redact_pii", Boolean, nullable=False),
    Column("updated_at", Double, nullable=False),
    # The readers' edition and the rule for secrets. Under another, the same bytes may give other text.
    Column("reading", Text, nullable=False, server_default=""),
    Index("documents_by_index", "collection_id", "index_name"),
)

chunks = Table(
    "chunks",
    metadata,
    # The revision and then the chunk's number, in hexadecimal. It is also the id of the chunk's vector.
    Column("id", Text, primary_key=True),
    Column("revision", Text, nullable=False),
    Column("hit", LargeBinary, nullable=False),
    Index("chunks_by_revision", "revision", "id"),
)

# Revisions that may have chunks and vectors but are no document's: still being written, or to be purged.
loose_revisions = Table(
    "loose_revisions",
    metadata,
    Column("revision", Text, primary_key=True),
    Column("tenant", Text, nullable=False),
    Column("user_id", Text, nullable=False),
    Column("collection_id", Text, nullable=False),
    Column("index_name", Text, nullable=False),
    # When its writer counts as dead. Once it is 0, the revision can only be purged.
    Column("expires_at", Double, nullable=False),
    Index("loose_revisions_by_collection", "collection_id"),
)

# Each embedding model has an index of its own, so vectors of two models never meet.
vector_indexes = Table(
    "vector_indexes",
    metadata,
    Column("model", Text, primary_key=True),
    Column("name", Text, nullable=False),
)
