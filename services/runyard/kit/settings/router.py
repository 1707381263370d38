"""Settings for models and providers."""

from typing import Annotated, Any

from pydantic import (
    BeforeValidator,
    Field,
    HttpUrl,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

from runyard.kit.settings.base import HeaderValue, Section

Usd = Annotated[float, Field(ge=0, allow_inf_nan=False)]
FailoverList = Annotated[
    list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value), Field(min_length=1)
]


class ProviderSettings(Section):
    api: str | None = None
    """openai-chat, openai-responses, anthropic, bedrock, local or an extension's. Well-known names need none."""
    base_url: HttpUrl | None = None
    """By default, the vendor's. Keys and headers from the environment are never sent to an address given here."""
    api_key: HeaderValue | None = None
    """Without it or `base_url`, the vendor's usual environment variable. Bedrock also takes AWS credentials."""
    headers: dict[str, HeaderValue] = {}
    """Sent with every request."""
    region: str | None = None
    """Bedrock's region. By default, the AWS environment's."""
    timeout_seconds: PositiveFloat = 120
    """The longest time with no text, thinking or tool arguments before an attempt counts as failed."""
    accept_unfinished_streams: bool = False
    """For a chat server that ends whole answers with neither a finish reason nor `[DONE]`."""
    options: dict[str, Any] = {}
    """Extra fields for every request body, or an extension's own settings."""


class Price(Section):
    input: Usd
    """USD per million input tokens."""
    output: Usd = 0
    """USD per million output tokens, thinking included."""
    cache_read: Usd | None = None
    """USD per million input tokens read from the prompt cache. By default, `input`."""
    cache_write: Usd | None = None
    """USD per million input tokens written to the prompt cache. By default, `input`."""


class ModelLimits(Section):
    context_window: PositiveInt | None = None
    """Tokens of input and output together. By default what genai-prices says, else 128,000."""
    max_output_tokens: PositiveInt | None = None
    """The most that the model is ever asked to write."""
    attachments: bool = True
    """Whether it takes images and PDFs."""


class Quotas(Section):
    """Days are UTC. By default there are no quotas."""

    daily_model_calls_per_user: NonNegativeInt | None = None
    """Model calls by one user."""
    daily_model_calls_per_tenant: NonNegativeInt | None = None
    """Model calls by all of a tenant's users."""
    daily_cost_usd_per_user: Usd | None = None
    """What one user may spend on model calls."""
    daily_cost_usd_per_tenant: Usd | None = None
    """What all of a tenant's users may spend on model calls."""


class RouterSettings(Section):
    providers: dict[Annotated[str, Field(pattern=r"^[\w.-]+$")], ProviderSettings] = {}
    """Model APIs, by a name of your choice."""
    models: dict[str, FailoverList] = {}
    """Aliases, each for a list of `provider/model` that are tried in order. Agents use `default`."""
    prices: dict[str, Price] = {}
    """By `provider/model`, where genai-prices has none or yours differs."""
    model_limits: dict[str, ModelLimits] = {}
    """What a model can take, by `provider/model`."""
    model_retries: NonNegativeInt | None = None
    """Further attempts once every model in a list has failed, after which a run fails. By default a run waits."""
    quotas: Quotas = Quotas()
