"""Documents, their chunks and the vector index."""
