# Traces go to Jaeger. The metrics of all six services are served together, on port 8889.
receivers:
  otlp:
    protocols:
      grpc: {endpoint: "0.0.0.0:4317"}
processors:
  batch: {}
exporters:
  otlp:
    endpoint: jaeger:4317
    tls: {insecure: true}
  prometheus:
    endpoint: "0.0.0.0:8889"
service:
  pipelines:
    traces: {receivers: [otlp], processors: [batch], exporters: [otlp]}
    metrics: {receivers: [otlp], processors: [batch], exporters: [prometheus]}
