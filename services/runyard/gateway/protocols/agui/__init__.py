"""AG-UI 1.0. An agent is an endpoint, and a thread is a conversation."""

PATHS = ("/agui",)
