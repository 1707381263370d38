image:
  # Build it from deploy/Dockerfile, and push it where the cluster can pull it.
  repository: runyard
  # By default, the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# runyard.yaml. Each service gets only its own part. Write a secret as ${NAME}, and give it under `secrets`.
config: {}

# A pod gets only the secrets that its part of `config` names. These names need no mention there:
#   DATABASE_URL, REDIS_URL  required
#   ADMIN_KEY, MESH_SECRET   generated once, unless given
#   OPENAI_API_KEY, ANTHROPIC_API_KEY, GROQ_API_KEY, OPENROUTER_API_KEY  for the router alone
secrets:
  # From Secrets of your own. NAME: {name: SECRET, key: KEY}
  existing: {}
  # Kept in a Secret that the chart makes. NAME: VALUE
  values: {}

# Set secretName or allowPlaintext.
tls:
  # A Secret with tls.crt, tls.key and ca.crt, valid for the name of each of the six Services.
  secretName: ""
  # Every caller, browsers and Prometheus included, must show a certificate from ca.crt.
  mutual: false
  # No TLS. Meant for a service mesh that encrypts for you.
  allowPlaintext: false

# For every service. `services.NAME` overrides any of it.
defaults:
  # With autoscaling, the fewest.
  replicas: 2
  autoscaling:
    enabled: true
    maxReplicas: 10
    cpuPercent: 70
  resources:
    requests: {cpu: 250m, memory: 256Mi}
    limits: {memory: 1Gi}
  # Plain variables, such as OTEL_EXPORTER_OTLP_ENDPOINT.
  env: {}
  # More NetworkPolicy egress rules, for addresses that the chart cannot see in `config`, `env` or `secrets.values`.
  egress: []
  serviceAccountName: ""
  podAnnotations: {}
  podLabels: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  volumes: []
  volumeMounts: []

services:
  gateway: {}
  orchestrator:
    autoscaling:
      # Also add replicas while a ready run has waited longer than this: slow runs fill a replica with little CPU.
      # It needs an adapter that serves the pods' runyard_queue_age_seconds as a custom metric. 0 is off.
      queueAgeSeconds: 0
  router:
    # Room for the local models.
    resources:
      requests: {memory: 512Mi}
      limits: {memory: 3Gi}
  tool: {}
  retrieval:
    # Room for the document parsers.
    resources:
      limits: {memory: 5Gi}
  memory: {}

networkPolicy:
  enabled: true
  # Who may reach the gateway, as NetworkPolicy peers. By default, anyone.
  httpFrom: []
  # Who may call over gRPC, besides this namespace's pods with the label RELEASE-client=true.
  grpcFrom: []
  # Who may scrape /metrics.
  metricsFrom: []
  # The ports of PostgreSQL and Redis.
  storePorts: [5432, 6379]

# Migrates the database before any pod is replaced, so that a failure leaves the old release serving.
migration:
  enabled: true

ingress:
  enabled: false
  className: ""
  host: ""
  # A Secret with the host's certificate. Required, unless TLS ends before the Ingress.
  tlsSecretName: ""
  tlsEndsEarlier: false
  annotations: {}

serviceMonitor:
  enabled: false
  interval: 30s
  labels: {}

# Stores of one replica each, with no backups. values-trial.yaml turns them on.
trial:
  postgresql: {enabled: false, image: "postgres:18", storage: 8Gi}
  redis: {enabled: false, image: "redis:8"}
  qdrant: {enabled: false, image: "qdrant/qdrant:v1.21.0-unprivileged", storage: 8Gi}
