"""The OpenAPI document: the REST routes from their shapes, and Connect's unary calls from the descriptors."""

from functools import cache
from typing import Any

from google.protobuf.descriptor import Descriptor, MethodDescriptor
from google.protobuf.descriptor import FieldDescriptor as Field
from pydantic.json_schema import models_json_schema

from runyard.gateway import shapes
from runyard.gateway.upstream import METHODS, path_of
from runyard.kit.rpc.handlers import access_of
from runyard.v1.access_pb2 import ACCESS_PROOF
from runyard.v1.run_pb2 import RunEvent

Json = dict[str, Any]

_REFERENCE = "#/components/schemas/{model}"
_SHAPES = (
    shapes.Orchestrate,
    shapes.Answered,
    shapes.Unfinished,
    shapes.Analytics,
    shapes.Fired,
    shapes.Failure,
    shapes.Steering,
    shapes.WaitAnswer,
    shapes.Event,
)
_SCALARS: dict[int, Json] = {
    Field.TYPE_STRING: {"type": "string"},
    Field.TYPE_BYTES: {"type": "string", "contentEncoding": "base64"},
    Field.TYPE_BOOL: {"type": "boolean"},
    Field.TYPE_DOUBLE: {"type": "number"},
    Field.TYPE_FLOAT: {"type": "number"},
    Field.TYPE_INT32: {"type": "integer", "format": "int32"},
    Field.TYPE_UINT32: {"type": "integer", "minimum": 0},
    Field.TYPE_INT64: {"type": ["string", "integer"], "format": "int64"},
}
_WELL_KNOWN: dict[str, Json] = {
    "google.protobuf.Timestamp": {"type": "string", "format": "date-time"},
    "google.protobuf.Duration": {"type": "string", "examples": ["1.5s"]},
    "google.protobuf.Struct": {"type": "object"},
}
_CONNECT_ERROR: Json = {
    "type": "object",
    "required": ["code"],
    "properties": {"code": {"type": "string"}, "message": {"type": "string"}, "details": {"type": "array"}},
}


@cache
def document() -> Json:
    schemas: Json = models_json_schema([(each, "validation") for each in _SHAPES], ref_template=_REFERENCE)[1]["$defs"]
    schemas["ConnectError"] = _CONNECT_ERROR
    unary = [method for method in METHODS.values() if not (method.client_streaming or method.server_streaming)]
    _message(RunEvent.DESCRIPTOR, schemas)
    return {
        "openapi": "3.1.0",
        "info": {"title": "Runyard", "version": "v1"},
        "security": [{"bearer": []}],
        "paths": _rest() | {path_of(method): {"post": _connect(method, schemas)} for method in unary},
        "components": {"schemas": schemas, "securitySchemes": {"bearer": {"type": "http", "scheme": "bearer"}}},
    }


def _named(name: str) -> Json:
    return {"$ref": _REFERENCE.format(model=name)}


def _body(description: str, schema: Json, media_type: str = "application/json") -> Json:
    return {"description": description, "content": {media_type: {"schema": schema}}}


def _parameter(place: str, name: str, required: bool = False) -> Json:
    return {"in": place, "name": name, "required": required or place == "path", "schema": {"type": "string"}}


def _rest() -> Json:
    failure = {"default": _body("A refusal, or a run that failed or was cancelled", _named("Failure"))}
    acting_for = _parameter("header", "runyard-user")
    once = _parameter("header", "Idempotency-Key")
    outcomes = {
        "200": _body("The answer", _named("Answered")),
        "202": _body("The run goes on, or waits for somebody", _named("Unfinished")),
        **failure,
    }
    orchestrate = {
        "operationId": "orchestrate",
        "summary": "Run the adaptive agent and wait for its answer",
        "parameters": [acting_for, once],
        "requestBody": _body("What to ask", _named("Orchestrate")) | {"required": True},
        "responses": outcomes,
    }

    def reading(name: str, summary: str) -> Json:
        parameters = [_parameter("path", "id"), _parameter("query", "includeIntermediateSteps"), acting_for]
        return {"operationId": name, "summary": summary, "parameters": parameters, "responses": outcomes}

    def telling(name: str, summary: str, shape: str) -> Json:
        return {
            "operationId": name,
            "summary": summary,
            "parameters": [_parameter("path", "id"), acting_for, once],
            "requestBody": _body("What the run is told", _named(shape)) | {"required": True},
            "responses": {"204": {"description": "It is stored"}, **failure},
        }

    analytics = {
        "operationId": "getAnalytics",
        "summary": "A conversation's totals",
        "parameters": [_parameter("path", "id"), _parameter("query", "user"), acting_for],
        "responses": {"200": _body("The totals", _named("Analytics")), **failure},
    }
    cursors = [_parameter("header", "Last-Event-ID"), _parameter("query", "afterSequence")]
    events = {
        "operationId": "watchRun",
        "summary": "A run's events, until run_finished",
        "parameters": [_parameter("path", "id"), *cursors, acting_for],
        "responses": {
            "200": _body("Each event's data is a runyard.v1.RunEvent", {"type": "string"}, "text/event-stream"),
            **failure,
        },
    }
    proof = [_parameter("header", f"webhook-{name}", required=True) for name in ("id", "timestamp", "signature")]
    fire = {
        "operationId": "fireTrigger",
        "summary": "Fire a webhook trigger, signed by the Standard Webhooks scheme",
        "security": [],
        "parameters": [_parameter("path", "tenant"), _parameter("path", "name"), *proof],
        "requestBody": _body("Given to the trigger as it stands", {}, "*/*"),
        "responses": {"202": _body("Accepted", _named("Fired")), **failure},
    }
    return {
        "/api/v1/orchestrate": {"post": orchestrate},
        "/api/v1/conversations/{id}/analytics": {"get": analytics},
        "/api/v1/runs/{id}": {"get": reading("getRun", "A run as it stands, with what it waits for")},
        "/api/v1/runs/{id}/wait": {"get": reading("waitRun", "A run, once it has ended or waits for somebody")},
        "/api/v1/runs/{id}/events": {"get": events, "post": telling("sendEvent", "Send a run an event", "Event")},
        "/api/v1/runs/{id}/steer": {"post": telling("steerRun", "Give a message to a live run", "Steering")},
        "/api/v1/waits/{id}/answer": {"post": telling("answerWait", "Answer any wait but an approval", "WaitAnswer")},
        "/api/v1/triggers/{tenant}/{name}": {"post": fire},
    }


def _connect(method: MethodDescriptor, schemas: Json) -> Json:
    service = method.containing_service.name
    return {
        "operationId": f"{service}_{method.name}",
        "tags": [service],
        **({"security": []} if access_of(method) == ACCESS_PROOF else {}),
        "parameters": [_parameter("header", "runyard-user")],
        "requestBody": _body("The request", _message(method.input_type, schemas)) | {"required": True},
        "responses": {
            "200": _body("The reply", _message(method.output_type, schemas)),
            "default": _body("A refusal", _named("ConnectError")),
        },
    }


def _message(message: Descriptor, schemas: Json) -> Json:
    name = message.full_name
    if name not in _WELL_KNOWN and name not in schemas:
        schemas[name] = {"type": "object"}
        schemas[name]["properties"] = {field.json_name: _field(field, schemas) for field in message.fields}
    return _WELL_KNOWN.get(name) or _named(name)


def _field(field: Any, schemas: Json) -> Json:
    if field.message_type and field.message_type.GetOptions().map_entry:
        return {"type": "object", "additionalProperties": _field(field.message_type.fields_by_name["value"], schemas)}
    if field.message_type:
        one = _message(field.message_type, schemas)
    elif field.enum_type:
        one = {"type": "string", "enum": list(field.enum_type.values_by_name)}
    else:
        one = _SCALARS[field.type]
    return {"type": "array", "items": one} if field.is_repeated else one
