"""Cases, and tests of agents on them."""
