"""Settings for documents, embeddings and search."""

from runyard.kit.settings.base import Section


class RetrievalSettings(Section):
    pass
