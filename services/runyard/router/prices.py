"""What tokens cost."""

import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from runyard.kit.settings.router import Price
from runyard.v1.message_pb2 import Usage

MILLION = 1e6
# Far below any token's price, and above the error of float arithmetic.
ROUNDING_USD = 1e-12
# Nobody but their makers can run these, so a gateway that offers one resells it.
CLOSED_MODEL = re.compile(r"claude-|gemini-|grok-|gpt-(?!oss)|o\d|text-embedding-")
# In a provider's name, or as its port, these mark a server that runs models itself, whatever it calls them.
SELF_HOSTED_NAME = re.compile(r"local|llama|vllm|sglang|lm.?studio", re.I)
SELF_HOSTED_PORT = re.compile(r":(11434|1234)(/|$)")


@dataclass(frozen=True)
class Tariff:
    # By the count of input tokens above which each applies, highest first. The last is for 0.
    tiers: dict[int, Price]

    def at(self, input_tokens: int) -> Price:
        return next((price for start, price in self.tiers.items() if input_tokens > start), self.tiers[0])

    def cost(self, usage: Usage) -> float:
        """Each token is priced once: as plain input, a cache read, a cache write or output."""
        price = self.at(usage.input_tokens)
        plain = usage.input_tokens - usage.cache_read_tokens - usage.cache_write_tokens
        return (
            plain * price.input
            + usage.cache_read_tokens * (price.input if price.cache_read is None else price.cache_read)
            + usage.cache_write_tokens * (price.input if price.cache_write is None else price.cache_write)
            + usage.output_tokens * price.output
        ) / MILLION

    def most(self, input_tokens: int, output_tokens: int) -> float:
        price = self.at(input_tokens)
        dearest_input = max(price.input, price.cache_read or 0, price.cache_write or 0)
        return (input_tokens * dearest_input + output_tokens * price.output) / MILLION

    def affordable_output(self, input_tokens: int, cap: int, usd: float) -> int:
        """How much of the cap the money surely pays for, after the input."""
        usd += ROUNDING_USD
        if self.most(input_tokens, cap) <= usd:
            return cap
        spare = usd - self.most(input_tokens, 0)
        return int(spare * MILLION / self.at(input_tokens).output) if spare > 0 else 0


FREE = Tariff({0: Price(input=0)})


def look_up(model: str, provider: str, base_url: str | None) -> tuple[Tariff | None, int | None]:
    """The tariff and window in genai-prices' bundled data, which is slow to import and to calculate with."""
    import genai_prices

    sellers: list[dict[str, Any]] = [{"provider_api_url": base_url}] if base_url else []
    if not (base_url and (SELF_HOSTED_NAME.search(provider) or SELF_HOSTED_PORT.search(base_url))):
        sellers.append({"provider_id": provider})
        # The name of an open model says nothing of who runs it, or at what price.
        if not base_url or CLOSED_MODEL.match(model):
            sellers.append({})
    for seller in sellers:
        with suppress(LookupError):
            found = genai_prices.calc_price(genai_prices.Usage(), model, **seller)
            return _tariff(vars(found.model_price)), found.model.context_window
    return None, None


def _tariff(listed: dict[str, Any]) -> Tariff:
    rates = {kind: rate for kind in Price.model_fields if (rate := listed.get(f"{kind}_mtok")) is not None}
    starts = {0} | {tier.start for rate in rates.values() for tier in getattr(rate, "tiers", ())}

    def above(start: int, rate: Any) -> Any:
        reached = [tier.price for tier in getattr(rate, "tiers", ()) if tier.start <= start]
        return reached[-1] if reached else getattr(rate, "base", rate)

    return Tariff(
        {
            start: Price.model_validate({"input": 0} | {kind: above(start, rate) for kind, rate in rates.items()})
            for start in sorted(starts, reverse=True)
        }
    )
