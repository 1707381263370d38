"""Finding and counting runs. `indexer.py` files them in batches, off their path, and `search.py` reads that."""
