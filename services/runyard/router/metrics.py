"""What the router reports about each attempt."""

from opentelemetry.metrics import Meter

from runyard.router.catalog import Model
from runyard.v1.message_pb2 import Usage


class Metrics:
    def __init__(self, meter: Meter) -> None:
        self._attempts = meter.create_counter("runyard.model.attempts", description="Model attempts, by outcome.")
        self._tokens = meter.create_counter("runyard.model.tokens", description="Tokens. Each has one kind.")
        self._cost = meter.create_counter("runyard.model.cost_usd", description="What model calls cost.")
        self._first_token = meter.create_histogram(
            "runyard.model.time_to_first_token",
            unit="s",
            description="From the start of an attempt to its first text.",
            explicit_bucket_boundaries_advisory=[0.05, 0.1, 0.25, 0.5, 1, 2, 4, 8, 15, 30, 60],
        )

    def record(self, model: Model, outcome: str, usage: Usage, first_token_seconds: float | None) -> None:
        labels = {"model": model.label}
        self._attempts.add(1, labels | {"outcome": outcome})
        for kind, tokens in (
            ("input", usage.input_tokens - usage.cache_read_tokens - usage.cache_write_tokens),
            ("cache_read", usage.cache_read_tokens),
            ("cache_write", usage.cache_write_tokens),
            ("output", usage.output_tokens),
        ):
            if tokens:
                self._tokens.add(tokens, labels | {"kind": kind})
        self._cost.add(usage.cost_usd, labels)
        if first_token_seconds is not None:
            self._first_token.record(first_token_seconds, labels)
