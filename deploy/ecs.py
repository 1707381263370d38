"""Writes an ECS task definition for each service, from a runyard.yaml.

Each ${NAME} in the file becomes a reference to the key NAME of one Secrets Manager secret.
"""

import argparse
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from chart_schema import settings_schema
from jsonschema import Draft7Validator
from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from runyard.ext.text import suggest
from runyard.kit.settings import VARIABLE

Json = dict[str, Any]

MESH: Json = YAML(typ="safe").load(Path(__file__).resolve().parents[1] / "helm/runyard/files/services.yaml")
GATEWAY_SETTINGS = ("grpc", "http", "tls", "limits", "drain_seconds", "log_level")
# CPU units and MiB. The router may hold a local model, and retrieval runs parsers.
SIZES = {"router": (1024, 3072), "retrieval": (1024, 5120)}
SECRET_ARN = r"arn:aws[\w-]*:secretsmanager:([\w-]+):\d{12}:secret:[\w/+=.@-]+"
ROLE_ARN = r"arn:aws[\w-]*:iam::\d{12}:role/[\w/+=,.@-]+"
# A task definition cannot hold a file, so the configuration travels in a variable.
START = 'printf %s "$SERVICE_CONFIG" > /tmp/runyard.yaml && exec runyard serve {} --config /tmp/runyard.yaml'
HEALTH_CHECK = ["CMD", "python", "-c", "import socket; socket.create_connection(('127.0.0.1', 8080), 3)"]


def problems_of(config: Json) -> Iterator[str]:
    """None of them quotes a value, which may be a secret."""
    for error in Draft7Validator(settings_schema({})).iter_errors(config):
        path = ".".join(map(str, error.absolute_path))
        if error.validator == "additionalProperties":
            known = error.schema["properties"]
            for key in error.instance.keys() - known.keys():
                yield f"{path or 'the top level'}: unknown key {key!r}{suggest(str(key), known)}"
        elif error.validator == "required":
            yield f"{path}: {error.message}"
        elif "pattern" in error.schema:
            yield f"{path} is a secret: write ${{NAME}}, and keep the value in Secrets Manager"
        else:
            yield f"{path} must be of type {error.validator_value}"


def service_config(config: Json, service: str, namespace: str) -> Json:
    others = {key for each in MESH.values() for key in each["settings"]} - set(MESH[service]["settings"])
    own = {key: value for key, value in config.items() if key not in others and value is not None}
    if service == "gateway":
        own = {key: value for key, value in own.items() if key in GATEWAY_SETTINGS}
    else:
        own = {"database_url": "${DATABASE_URL}", "redis_url": "${REDIS_URL}"} | own
        own["auth"] = {"admin_key": "${ADMIN_KEY}", "mesh_secret": "${MESH_SECRET}"} | own.get("auth", {})
    return own | {
        "data_dir": "/data",
        "grpc": own.get("grpc", {}) | {"listen": "0.0.0.0:50051"},
        "http": own.get("http", {}) | {"listen": "0.0.0.0:8080"},
        "peers": {peer: f"{peer}.{namespace}:50051" for peer in MESH[service]["calls"]},
    }


def task_definition(config: Json, service: str, options: argparse.Namespace) -> Json:
    text = json.dumps(service_config(config, service, options.namespace), default=str, ensure_ascii=False)
    names = {match[2] for match in VARIABLE.finditer(text) if not match[1] and match[3] is None}
    names |= set(options.provider_key) & set(MESH[service].get("keys", ()))
    cpu, memory = SIZES.get(service, (512, 1024))
    logs = {
        "awslogs-group": options.log_group,
        "awslogs-region": options.secret.split(":")[3],
        "awslogs-stream-prefix": service,
    }
    container = {
        "name": service,
        "image": options.image,
        "essential": True,
        "user": "10001",
        "readonlyRootFilesystem": True,
        "linuxParameters": {"initProcessEnabled": True, "capabilities": {"drop": ["ALL"]}},
        "command": ["sh", "-c", START.format(service)],
        "environment": [{"name": "SERVICE_CONFIG", "value": text}],
        "secrets": [{"name": name, "valueFrom": f"{options.secret}:{name}::"} for name in sorted(names)],
        "portMappings": [{"name": "grpc", "containerPort": 50051}, {"name": "http", "containerPort": 8080}],
        "mountPoints": [{"sourceVolume": name, "containerPath": f"/{name}"} for name in ("data", "tmp")],
        "healthCheck": {"command": HEALTH_CHECK, "interval": 15, "startPeriod": 120},
        # The longest that Fargate allows, so that a write in flight can finish.
        "stopTimeout": 120,
        "logConfiguration": {"logDriver": "awslogs", "options": logs},
    }
    return {
        "family": f"runyard-{service}",
        "requiresCompatibilities": ["FARGATE"],
        "networkMode": "awsvpc",
        "cpu": str(cpu),
        "memory": str(memory),
        "executionRoleArn": options.execution_role,
        **({"taskRoleArn": role} if (role := options.task_role.get(service)) else {}),
        "volumes": [{"name": "data"}, {"name": "tmp"}],
        "containerDefinitions": [container],
    }


def read_config(path: Path) -> Json:
    try:
        config = YAML(typ="safe", pure=True).load(path.read_bytes()) or {}
    except OSError as error:
        sys.exit(f"{path}: {error.strerror}")
    except MarkedYAMLError as error:
        sys.exit(f"{path}:{error.problem_mark.line + 1}: {str(error.problem).partition(' with value')[0]}")
    except YAMLError:
        sys.exit(f"{path}: it must be YAML, saved as UTF-8")
    if not isinstance(config, dict):
        sys.exit(f"{path}: expected keys and values")
    if problems := sorted(problems_of(config)):
        sys.exit("\n".join(f"{path}: {problem}" for problem in problems))
    if not any((config.get("tls") or {}).get(key) for key in ("cert_file", "allow_plaintext")):
        sys.exit(f"{path}: set tls.cert_file and tls.key_file, or tls.allow_plaintext if the network encrypts for you")
    return config


def task_role(text: str) -> tuple[str, str]:
    if not (match := re.fullmatch(rf"(?:({'|'.join(MESH)})=)?({ROLE_ARN})", text)):
        raise argparse.ArgumentTypeError("expected the ARN of an IAM role, perhaps after a service's name and =")
    return match[1] or "router", match[2]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path)
    parser.add_argument("--image", required=True)
    parser.add_argument("--secret", required=True, metavar="ARN", help="a JSON secret, with a key for each ${NAME}")
    parser.add_argument("--execution-role", required=True, metavar="ARN", help="it must be able to read that secret")
    parser.add_argument(
        "--task-role",
        action="append",
        default=[],
        type=task_role,
        metavar="[SERVICE=]ARN",
        help="a role for the router, which calls Bedrock with it, or for the service named",
    )
    parser.add_argument(
        "--provider-key",
        action="append",
        default=[],
        choices=MESH["router"]["keys"],
        help="also give the router this key",
    )
    parser.add_argument("--namespace", default="runyard.local", help="the Cloud Map namespace (default: %(default)s)")
    parser.add_argument("--log-group", default="/ecs/runyard")
    parser.add_argument("--out", type=Path, default=Path("ecs"), metavar="FOLDER")
    options = parser.parse_args()
    options.task_role = dict(options.task_role)
    if not re.fullmatch(SECRET_ARN, options.secret):
        parser.error("--secret must be the ARN of a Secrets Manager secret")
    config = read_config(options.config)
    options.out.mkdir(parents=True, exist_ok=True)
    for service in MESH:
        file = options.out / f"{service}.json"
        file.write_text(json.dumps(task_definition(config, service, options), indent=2) + "\n")
        print(file)


if __name__ == "__main__":
    main()
