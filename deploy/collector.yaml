# An OpenTelemetry Collector between a fleet of agents and the back ends. The agents have already
# sampled whole traces, so it keeps no state: run any number behind one address.
receivers:
  otlp:
    protocols:
      grpc:
        endpoint: ${env:LISTEN_GRPC:-0.0.0.0:4317}
      http:
        endpoint: ${env:LISTEN_HTTP:-0.0.0.0:4318}

processors:
  # Past this it refuses data, and the agents retry and count what they lose.
  memory_limiter:
    check_interval: 1s
    limit_mib: ${env:MEMORY_MIB:-1500}

exporters:
  otlp_http/traces:
    endpoint: ${env:TRACES_ENDPOINT}  # such as http://jaeger:4318
    sending_queue:
      sizer: items
      queue_size: 500000
      batch:
        flush_timeout: 1s
        min_size: 2000
        max_size: 4000
  otlp_http/metrics:
    endpoint: ${env:METRICS_ENDPOINT}  # such as http://prometheus:9090/api/v1/otlp

service:
  pipelines:
    traces:
      receivers: [otlp]
      processors: [memory_limiter]
      exporters: [otlp_http/traces]
    metrics:
      receivers: [otlp]
      processors: [memory_limiter]
      exporters: [otlp_http/metrics]
