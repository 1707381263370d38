# A trial on one node: its own stores, one replica of each service, and no TLS inside the cluster.
trial:
  postgresql: {enabled: true}
  redis: {enabled: true}
  qdrant: {enabled: true}
tls:
  allowPlaintext: true
defaults:
  replicas: 1
  autoscaling: {maxReplicas: 3}
  resources:
    requests: {cpu: 100m}
