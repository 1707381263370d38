"""Starts any set of services in one process."""

import os

# Libraries read these as they load. Nothing may phone home, and gRPC's own log lines are not JSON.
for _name, _value in {
    "GRPC_ENABLE_FORK_SUPPORT": "0",
    "GRPC_VERBOSITY": "NONE",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "ORT_DISABLE_TELEMETRY": "1",
}.items():
    os.environ.setdefault(_name, _value)

SERVICES = ("router", "retrieval", "memory", "tool", "orchestrator", "gateway")
