"""Writes the chart's values.schema.json, so that a misspelt setting under `config` fails at install."""

import json
from pathlib import Path
from typing import Any

from runyard.kit.settings import Settings
from runyard.mesh import SERVICES

Schema = dict[str, Any]

TARGET = Path(__file__).resolve().parents[1] / "helm" / "runyard" / "values.schema.json"
SET_BY_THE_CHART = {
    "Settings": ("data_dir", "database_url", "redis_url", "peers", "tls"),
    "Auth": ("admin_key", "mesh_secret"),
    "Grpc": ("listen",),
    "Http": ("listen",),
}
# `config` ends up in ConfigMaps, so a secret there must be a reference.
REFERENCE = r"\$\{\w+"

TEXT: Schema = {"type": "string"}
NAME: Schema = {"type": "string", "minLength": 1}
FLAG: Schema = {"type": "boolean"}
COUNT: Schema = {"type": "integer", "minimum": 1}
OBJECT: Schema = {"type": "object"}


def only(*required: str, **properties: Schema) -> Schema:
    closed = {"type": "object", "additionalProperties": False, "properties": properties}
    return closed | ({"required": list(required)} if required else {})


def list_of(item: Schema) -> Schema:
    return {"type": "array", "items": item}


def map_of(value: Schema) -> Schema:
    return {"type": "object", "additionalProperties": value}


def settings_schema(left_out: dict[str, tuple[str, ...]]) -> Schema:
    """The keys of runyard.yaml. Types are left to the services, since any value may be a ${VAR}."""
    settings = Settings.model_json_schema()

    def keys_of(schema: Schema) -> Schema:
        if "$ref" in schema:
            return keys_of(settings["$defs"][schema["$ref"].rpartition("/")[2]])
        if "anyOf" in schema:
            return keys_of(schema["anyOf"][0])
        if schema.get("format") == "password":
            return {"type": "string", "pattern": REFERENCE}
        if "properties" in schema:
            own = schema["properties"].keys() - left_out.get(schema["title"], ())
            inner = {key: keys_of(schema["properties"][key]) for key in sorted(own)}
            return only(*schema.get("required", ()), **inner) | {"type": ["object", "null"]}
        if "items" in schema and (item := keys_of(schema["items"])):
            return list_of(item)
        values = next(iter(schema.get("patternProperties", {}).values()), schema.get("additionalProperties"))
        return map_of(value) if isinstance(values, dict) and (value := keys_of(values)) else {}

    return keys_of(settings)


def values_schema() -> Schema:
    amounts = map_of({"type": ["string", "number"]})
    service = only(
        replicas=COUNT,
        autoscaling=only(enabled=FLAG, maxReplicas=COUNT, cpuPercent=COUNT, queueAgeSeconds=COUNT | {"minimum": 0}),
        resources=only(requests=amounts, limits=amounts),
        env=map_of(TEXT),
        egress=list_of(only(to=list_of(OBJECT), ports=list_of(OBJECT))),
        serviceAccountName=TEXT,
        podAnnotations=map_of(TEXT),
        podLabels=map_of(TEXT),
        nodeSelector=map_of(TEXT),
        tolerations=list_of(OBJECT),
        affinity=OBJECT,
        volumes=list_of(OBJECT),
        volumeMounts=list_of(OBJECT),
    )
    peers = list_of(only(podSelector=OBJECT, namespaceSelector=OBJECT, ipBlock=OBJECT))
    store = only(enabled=FLAG, image=NAME, storage=NAME)
    values = only(
        image=only(
            "repository",
            repository=NAME,
            tag=TEXT,
            pullPolicy={"enum": ["Always", "IfNotPresent", "Never"]},
            pullSecrets=list_of(only("name", name=NAME)),
        ),
        config=settings_schema(SET_BY_THE_CHART),
        secrets=only(existing=map_of(only("name", "key", name=NAME, key=NAME)), values=map_of(NAME)),
        tls=only(secretName=TEXT, mutual=FLAG, allowPlaintext=FLAG),
        defaults={"$ref": "#/definitions/service"},
        services=only(**{name: {"$ref": "#/definitions/service"} for name in SERVICES}),
        networkPolicy=only(enabled=FLAG, httpFrom=peers, grpcFrom=peers, metricsFrom=peers, storePorts=list_of(COUNT)),
        migration=only(enabled=FLAG),
        ingress=only(
            enabled=FLAG, className=TEXT, host=TEXT, tlsSecretName=TEXT, tlsEndsEarlier=FLAG, annotations=map_of(TEXT)
        ),
        serviceMonitor=only(enabled=FLAG, interval=NAME, labels=map_of(TEXT)),
        trial=only(postgresql=store, redis=only(enabled=FLAG, image=NAME), qdrant=store),
        **{"global": OBJECT},
    )
    return {"$schema": "http://json-schema.org/draft-07/schema#", **values, "definitions": {"service": service}}


if __name__ == "__main__":
    TARGET.write_text(json.dumps(values_schema(), indent=2) + "\n")
