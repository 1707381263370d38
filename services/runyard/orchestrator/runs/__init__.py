"""Runs as callers meet them: intake, pinning, queries, watching, answers and removal."""
