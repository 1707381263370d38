"""Caps an attempt's output so that, at its worst, it stays within the allowance, the quotas and the window."""

from runyard.kit.errors import FailedPrecondition, ResourceExhausted
from runyard.router.catalog import Model
from runyard.router.prices import FREE
from runyard.router.quotas import Hold, Quotas
from runyard.router.tokens import MIN_OUTPUT_TOKENS, estimate_input, most_input
from runyard.v1.message_pb2 import Usage
from runyard.v1.router_pb2 import Allowance, GenerateRequest

# Under a limit every attempt needs a cap. A run that crashes in mid-call is charged for all of it.
DEFAULT_OUTPUT_TOKENS = 8192


class Budget:
    """Sets `max_output_tokens` on the request that it is given."""

    def __init__(self, model: Model, request: GenerateRequest, allowance: Allowance, quotas: Quotas) -> None:
        self._request, self._quotas = request, quotas
        self._tariff = model.tariff or FREE
        self._input = 0
        # What lowered the cap: "allowance", a quota's name, or nothing.
        self.limited_by = ""
        self.reserved: Usage | None = None

        if model.tariff is None and (allowance.HasField("cost_usd") or quotas.limit_cost):
            message = f"a cost limit cannot be kept on {model.name}, which has no price; give it one under `prices`"
            raise FailedPrecondition("MODEL_NOT_PRICED", message)
        self._has_allowance = bool(allowance.ListFields())
        limited = self._has_allowance or quotas.limit_cost
        ceiling = model.limits.max_output_tokens
        cap = request.settings.max_output_tokens or (DEFAULT_OUTPUT_TOKENS if limited else ceiling or 0)
        if cap and model.known_window:
            cap = min(cap, max(model.known_window - estimate_input(request), MIN_OUTPUT_TOKENS))
        request.settings.max_output_tokens = min(cap, ceiling or cap)
        if limited:
            bound = most_input(request) + (model.provider.tool_preamble_tokens if request.tools else 0)
            self._input = min(bound, model.known_window or bound)
            self._fit(allowance)

    @property
    def _output(self) -> int:
        return max(self._request.settings.max_output_tokens, MIN_OUTPUT_TOKENS)

    def _fit(self, allowance: Allowance) -> None:
        room = self._output
        if allowance.HasField("tokens"):
            room = min(room, allowance.tokens - self._input)
        if room < MIN_OUTPUT_TOKENS:
            need = f"{self._input + MIN_OUTPUT_TOKENS} tokens, and the token limit leaves {allowance.tokens}"
            raise ResourceExhausted("ALLOWANCE_EXCEEDED", f"the next model call may need {need}")
        if allowance.HasField("cost_usd"):
            room = self._tariff.affordable_output(self._input, room, allowance.cost_usd)
        if room < MIN_OUTPUT_TOKENS:
            least = self._tariff.most(self._input, MIN_OUTPUT_TOKENS)
            need = f"${least:.6f}, and the cost limit leaves ${allowance.cost_usd:.6f}"
            raise ResourceExhausted("ALLOWANCE_EXCEEDED", f"the next model call may need {need}")
        self._lower(room, "allowance")

    def _lower(self, room: int, limit: str) -> None:
        if room < self._request.settings.max_output_tokens:
            self._request.settings.max_output_tokens, self.limited_by = room, limit

    async def reserve(self, hold: Hold) -> None:
        tariff = self._tariff if self._quotas.limit_cost else FREE
        await self._quotas.reserve(hold, *(tariff.most(self._input, n) for n in (MIN_OUTPUT_TOKENS, self._output)))
        if hold.limited_by:
            room = tariff.affordable_output(self._input, self._output, hold.cost_usd)
            self._lower(max(room, MIN_OUTPUT_TOKENS), hold.limited_by)
        if self._has_allowance:
            cost = self._tariff.most(self._input, self._output)
            self.reserved = Usage(input_tokens=self._input, output_tokens=self._output, cost_usd=cost, estimated=True)
