"""A2A 1.0: a task is a run, a context is a conversation, and a message id is a request id."""

PATHS = ("/a2a",)
