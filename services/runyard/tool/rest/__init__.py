"""REST APIs as tools: one by one under `tools.http`, or from a description under `tools.openapi`."""
