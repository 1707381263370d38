"""What the router reports about each attempt."""

from collections import defaultdict

from opentelemetry.metrics import CallbackOptions, Meter, Observation

from runyard.router.models import Model
from runyard.v1.message_pb2 import Usage


def _totals(meter: Meter, name: str, description: str, *labels: str) -> defaultdict[tuple[str, ...], float]:
    """A counter that is read when scraped. Adding to the SDK's own would be a tenth of a call's CPU."""
    totals: defaultdict[tuple[str, ...], float] = defaultdict(float)

    def observe(_: CallbackOptions) -> list[Observation]:
        return [Observation(total, dict(zip(labels, key, strict=True))) for key, total in totals.copy().items()]

    meter.create_observable_counter(name, [observe], description=description)
    return totals


class Metrics:
    def __init__(self, meter: Meter) -> None:
        self._attempts = _totals(meter, "runyard.model.attempts", "Model attempts, by outcome.", "model", "outcome")
        self._tokens = _totals(meter, "runyard.model.tokens", "Tokens. Each has one kind.", "model", "kind")
        self._cost = _totals(meter, "runyard.model.cost_usd", "What model calls cost.", "model")
        self._first_token = meter.create_histogram(
            "runyard.model.time_to_first_token",
            unit="s",
            description="From the start of an attempt to its first text.",
            explicit_bucket_boundaries_advisory=[0.05, 0.1, 0.25, 0.5, 1, 2, 4, 8, 15, 30, 60],
        )

    def record(self, model: Model, outcome: str, usage: Usage, first_token_seconds: float | None) -> None:
        label = model.label
        self._attempts[label, outcome] += 1
        self._tokens[label, "input"] += usage.input_tokens - usage.cache_read_tokens - usage.cache_write_tokens
        self._tokens[label, "cache_read"] += usage.cache_read_tokens
        self._tokens[label, "cache_write"] += usage.cache_write_tokens
        self._tokens[label, "output"] += usage.output_tokens
        self._cost[(label,)] += usage.cost_usd
        if first_token_seconds is not None:
            self._first_token.record(first_token_seconds, {"model": label})
