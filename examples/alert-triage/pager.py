"""Stands in for an on-call system, as an MCP server. It writes each page to pages.jsonl."""

import json
from pathlib import Path

from mcp.server import MCPServer

DEPLOYS = {"checkout": ["v212, 6 minutes ago: new payment client"]}

server = MCPServer("oncall")


@server.tool()
def recent_deploys(service: str) -> list[str]:
    """Lists what was deployed to a service in the last hour."""
    return DEPLOYS.get(service, [])


@server.tool()
def page(service: str, summary: str) -> str:
    """Wakes whoever is on call for a service."""
    with Path("pages.jsonl").open("a") as pages:
        print(json.dumps({"service": service, "summary": summary}), file=pages)
    return f"Paged the {service} team: {summary}"


if __name__ == "__main__":
    server.run()
