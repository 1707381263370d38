"""Makes again the body of an earlier attempt, by the steps that made it then."""

import re
from dataclasses import replace

from google.protobuf.json_format import MessageToJson

from runyard.ext import Endpoint, ModelCall, ProviderError
from runyard.kit.errors import InvalidArgument
from runyard.kit.identity import Caller
from runyard.router.attempt import Shared
from runyard.router.prepared import Prepared, reworded
from runyard.router.providers.content import Content
from runyard.v1.router_pb2 import GenerateRequest, ShowRequestRequest, ShowRequestResponse

NO_ATTEMPT = "No attempt of this step has ended, so this is what its first model would be sent now."
CHANGED = "The configuration or the release has changed since, so this may differ from what was sent."
UNFITTED = "This is the request before it was fitted to a model, because that cannot be done now: {}"
_NAMES_A_SECRET = re.compile(r"key|token|secret|password|auth|credential", re.IGNORECASE)


async def show(shared: Shared, asked: ShowRequestRequest, caller: Caller) -> ShowRequestResponse:
    fitting, models = asked.fitting, shared.models
    request, _ = await shared.redaction.of_request(reworded(asked.request, fitting), caller)
    try:
        model, *_ = await models.resolve([fitting.model] if fitting.model else request.models or ["default"], caller)
        if fitting.model:
            model = replace(model, known_window=fitting.context_window or None)
        prepared, note = Prepared(model, request, limited=False, room=fitting.room), NO_ATTEMPT
        if fitting.model:
            prepared.request.settings.max_output_tokens = fitting.max_output_tokens
            note = "" if prepared.checksum() == fitting.checksum else CHANGED
        async with shared.attached.loaded(prepared.request, caller):
            if body_of := getattr(await models.client(model), "body", None):
                call = ModelCall(model.id, prepared.request, lambda _: None, context_window=model.window)
                text = Content(await body_of(call) | _without_secrets(model.endpoint)).whole().decode()
            else:  # This is what the extension's client was given.
                text = _as_json(prepared.request)
    except (InvalidArgument, ProviderError) as error:
        return ShowRequestResponse(request_json=_as_json(request), model=fitting.model, note=UNFITTED.format(error))
    return ShowRequestResponse(request_json=text, model=model.name, note=note)


def _as_json(request: GenerateRequest) -> str:
    return MessageToJson(request, preserving_proto_field_name=True, indent=None, ensure_ascii=False)


def _without_secrets(endpoint: Endpoint) -> dict[str, object]:
    """Those of its `options` that hold a credential, as some gateways want in the body, with that hidden."""

    def hidden(name: str, value: object) -> object:
        if isinstance(value, dict):
            return {key: hidden(f"{name} {key}", each) for key, each in value.items()}
        if isinstance(value, list):
            return [hidden(name, each) for each in value]
        known = value in (endpoint.api_key, *endpoint.headers.values())
        return "[secret]" if isinstance(value, str) and (known or _NAMES_A_SECRET.search(name)) else value

    return {name: safe for name, value in endpoint.options.items() if (safe := hidden(name, value)) != value}
