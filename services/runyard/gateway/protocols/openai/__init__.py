"""OpenAI's Chat Completions, Responses and models. An agent is a model."""

PATHS = ("/v1",)
