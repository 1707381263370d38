# How each trial store's image is run. `data` is kept on a volume, and `scratch` is writable but not kept.
postgresql:
  port: 5432
  clients: [orchestrator, router, tool, retrieval, memory, migrate]
  user: 999
  args: [-c, max_connections=200]
  env: {POSTGRES_USER: runyard}
  secrets: {POSTGRES_PASSWORD: POSTGRES_PASSWORD}
  data: /var/lib/postgresql
  scratch: [/var/run/postgresql, /tmp]
redis:
  port: 6379
  clients: [orchestrator, router, tool, retrieval, memory]
  user: 999
  args: [redis-server, --save, "", --requirepass, $(REDIS_PASSWORD)]
  secrets: {REDIS_PASSWORD: REDIS_PASSWORD}
  scratch: [/data]
qdrant:
  port: 6333
  clients: [retrieval]
  user: 1000
  env: {QDRANT__TELEMETRY_DISABLED: "true", QDRANT_INIT_FILE_PATH: /tmp/initialized}
  secrets: {QDRANT__SERVICE__API_KEY: QDRANT_API_KEY}
  data: /qdrant/storage
  scratch: [/qdrant/snapshots, /tmp]
