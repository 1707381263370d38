"""Settings for documents, embeddings and search."""

from pydantic import Field, PositiveFloat, PositiveInt

from runyard.kit.settings.base import HeaderValue, Section
from runyard.kit.settings.core import GIB


class Embedding(Section):
    model: str = Field(default="local/Xenova/all-MiniLM-L6-v2", pattern="^[^/]+/.+")
    """`local/` and a hub name or folder with an ONNX model, or `provider/model`. A change needs `runyard reindex`."""
    dimensions: PositiveInt | None = None
    """Asks a hosted model for shorter vectors."""
    query_prefix: str = ""
    """Put before a query, for models that are trained with one, such as `query: `."""
    passage_prefix: str = ""
    """Put before a passage, likewise."""


class Reranking(Section):
    enabled: bool = False
    """Rerank searches that do not say. It costs seconds of CPU for each."""
    model: str = "cross-encoder/ms-marco-MiniLM-L6-v2"
    """The hub name or folder of a BERT cross-encoder."""


class Parsing(Section):
    seconds: PositiveInt = 120
    """How long one document's parser may take."""
    memory_bytes: PositiveInt = 2 * GIB
    """How much memory it may use, on Linux."""
    workers: PositiveInt = 2
    """How many documents a replica parses at once. Two more may be, for users who have none under way."""


class Ragie(Section):
    api_key: HeaderValue
    """The Ragie key."""
    base_url: str = Field(default="https://api.ragie.ai", pattern="^https?://")
    """Where Ragie is."""
    collections: dict[str, dict[str, str]]
    """The collections that Ragie serves, each with the metadata that picks its documents from the tenant's."""
    timeout_seconds: PositiveFloat = 10
    """How long to wait before searching the local index instead."""


class RetrievalSettings(Section):
    qdrant_url: str | None = Field(default=None, pattern="^https?://")
    """A Qdrant server. By default, pgvector on PostgreSQL, or else Qdrant Edge in `data_dir`."""
    qdrant_api_key: HeaderValue | None = None
    """That server's key."""
    embedding: Embedding = Embedding()
    reranking: Reranking = Reranking()
    parsing: Parsing = Parsing()
    ragie: Ragie | None = None
