"""The tools of MCP servers. Only `remote` may be imported at the start: the rest load the SDK, which is slow."""
