"""The tool registry and the ledger of calls."""
