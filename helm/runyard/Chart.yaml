apiVersion: v2
name: runyard
description: A gRPC mesh that runs LLM agents. A run survives any crash and never repeats a side effect.
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.30.0-0"
