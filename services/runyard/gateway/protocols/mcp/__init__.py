"""The Model Context Protocol: each agent is a tool."""

PATHS = ("/mcp", "/.well-known/oauth-protected-resource")
