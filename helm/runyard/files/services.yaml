# The mesh's shape. The chart and deploy/ecs.py both read it.
#   calls     the services that it calls
#   settings  the keys of runyard.yaml that only the services which list them get. All but the gateway get the rest.
#   keys      secrets that it reads from the environment, though no setting names them
#   ports     where it connects outside the mesh, whatever its settings say
gateway:
  calls: [orchestrator, router, tool, retrieval, memory]
  settings: []
orchestrator:
  calls: [router, tool, retrieval, memory]
  settings: [webhooks]
router:
  calls: []
  settings: [providers, prices, model_limits, model_retries, quotas]
  keys: [OPENAI_API_KEY, ANTHROPIC_API_KEY, GROQ_API_KEY, OPENROUTER_API_KEY]
  ports: [443]
tool:
  calls: [retrieval, memory]
  settings: [tools, credentials]
  ports: [80, 443]
retrieval:
  calls: [router, orchestrator]
  settings: [qdrant_url, qdrant_api_key, parsing, ragie]
memory:
  calls: [retrieval]
  settings: []
