"""The parts of migration 0002, one for each group of tables."""
