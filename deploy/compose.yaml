# The six services apart, with their stores and a trace viewer, on one machine. Ports open on loopback alone.
name: runyard

x-listening: &listening
  RUNYARD_GRPC__LISTEN: 0.0.0.0:50051
  RUNYARD_HTTP__LISTEN: 0.0.0.0:8080
  RUNYARD_TLS__ALLOW_PLAINTEXT: "true"
  RUNYARD_PEERS__ORCHESTRATOR: orchestrator:50051
  RUNYARD_PEERS__ROUTER: router:50051
  RUNYARD_PEERS__TOOL: tool:50051
  RUNYARD_PEERS__RETRIEVAL: retrieval:50051
  RUNYARD_PEERS__MEMORY: memory:50051
  OTEL_EXPORTER_OTLP_ENDPOINT: http://collector:4317

x-storing: &storing
  <<: *listening
  RUNYARD_DATABASE_URL: postgresql://runyard:${POSTGRES_PASSWORD:-runyard}@postgres/runyard
  RUNYARD_REDIS_URL: redis://redis

x-process: &process
  image: runyard:0.2.0
  pull_policy: never
  restart: unless-stopped
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  # Long enough for a write in flight to finish.
  stop_grace_period: 115s
  healthcheck:
    test: [CMD, python, -c, "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8080/readyz')"]
    interval: 10s
    start_period: 60s

x-service: &service
  <<: *process
  environment: *storing
  networks: [default, stores]
  # The first to start makes the root key and the mesh secret here, for all five.
  volumes: ["data:/data"]
  depends_on:
    postgres: {condition: service_healthy}
    redis: {condition: service_started}

services:
  gateway:
    <<: *process
    build: {context: .., dockerfile: deploy/Dockerfile}
    command: [runyard, serve, gateway]
    environment: *listening
    ports: ["127.0.0.1:8080:8080"]
  orchestrator:
    <<: *service
    command: [runyard, serve, orchestrator]
    ports: ["127.0.0.1:50051:50051"]
  router:
    <<: *service
    command: [runyard, serve, router]
    environment:
      <<: *storing
      OPENAI_API_KEY:
      ANTHROPIC_API_KEY:
      GROQ_API_KEY:
      OPENROUTER_API_KEY:
  tool:
    <<: *service
    command: [runyard, serve, tool]
  retrieval:
    <<: *service
    command: [runyard, serve, retrieval]
    environment:
      <<: *storing
      RUNYARD_QDRANT_URL: http://qdrant:6333
  memory:
    <<: *service
    command: [runyard, serve, memory]

  postgres:
    image: postgres:18
    restart: unless-stopped
    environment:
      POSTGRES_USER: runyard
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:-runyard}
    networks: [stores]
    volumes: ["postgres:/var/lib/postgresql"]
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, runyard]
      interval: 3s
      retries: 20
  redis:
    image: redis:8
    restart: unless-stopped
    command: [redis-server, --save, ""]
    networks: [stores]
  qdrant:
    image: qdrant/qdrant:v1.21.0
    restart: unless-stopped
    environment:
      QDRANT__TELEMETRY_DISABLED: "true"
    networks: [stores]
    volumes: ["qdrant:/qdrant/storage"]

  collector:
    image: otel/opentelemetry-collector-contrib:0.130.0
    restart: unless-stopped
    volumes: ["./collector.yaml:/etc/otelcol-contrib/config.yaml:ro"]
    ports: ["127.0.0.1:8889:8889"]
  jaeger:
    image: jaegertracing/jaeger:2.8.0
    restart: unless-stopped
    ports: ["127.0.0.1:16686:16686"]

networks:
  default:
  stores: {internal: true}

volumes:
  data:
  postgres:
  qdrant:
