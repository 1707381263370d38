"""Conversations, summaries and long-term memories."""
