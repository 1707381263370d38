"""Lowers an attempt's output cap until, at its worst, it stays within the allowance and the quotas."""

from runyard.kit.errors import FailedPrecondition, ResourceExhausted
from runyard.kit.tokens import MIN_OUTPUT_TOKENS
from runyard.router.holds import Hold
from runyard.router.prepared import Prepared
from runyard.router.prices import FREE
from runyard.router.quotas import Quotas
from runyard.v1.router_pb2 import Allowance

ALLOWANCE = "allowance"


def is_limited(allowance: Allowance, quotas: Quotas) -> bool:
    return bool(allowance.ListFields()) or quotas.limit_cost


async def reserve(prepared: Prepared, allowance: Allowance, quotas: Quotas, hold: Hold) -> str:
    """Gives what lowered the cap: ALLOWANCE, a quota's name, or nothing."""
    tariff = prepared.model.tariff or FREE
    if not is_limited(allowance, quotas):
        await quotas.reserve(hold, 0, 0)
        return ""
    model, worst = prepared.model, prepared.worst_case()
    if model.tariff is None and (allowance.HasField("cost_usd") or quotas.limit_cost):
        message = f"a cost limit cannot be kept on {model.name}, which has no price; give it one under `prices`"
        raise FailedPrecondition("MODEL_NOT_PRICED", message)
    read, cap = worst.input_tokens, worst.output_tokens
    least_usd = tariff.most(read, MIN_OUTPUT_TOKENS)

    if allowance.HasField("tokens") and (cap := min(cap, allowance.tokens - read)) < MIN_OUTPUT_TOKENS:
        raise _too_little(f"{read + MIN_OUTPUT_TOKENS} tokens, and the token limit leaves {allowance.tokens}")
    if (
        allowance.HasField("cost_usd")
        and (cap := tariff.affordable_output(read, cap, allowance.cost_usd)) < MIN_OUTPUT_TOKENS
    ):
        raise _too_little(f"${least_usd:.6f}, and the cost limit leaves ${allowance.cost_usd:.6f}")
    await quotas.reserve(hold, least_usd, tariff.most(read, cap))
    if hold.limited_by:
        cap = tariff.affordable_output(read, cap, hold.cost_usd)
    if cap == worst.output_tokens:
        return ""
    prepared.request.settings.max_output_tokens = cap
    return hold.limited_by or ALLOWANCE


def _too_little(need: str) -> ResourceExhausted:
    return ResourceExhausted("ALLOWANCE_EXCEEDED", f"the next model call may need {need}")
