# docs/install.md explains these.
image:
  repository: borehole
  tag: ""  # the chart's appVersion
  pullPolicy: IfNotPresent
  pullSecrets: []

# The settings file of docs/settings.md, as YAML. A change takes effect with no restart.
settings:
  target:
    endpoint: ""  # such as http://collector.monitoring:4318
    sample_rate: 0.01
    keep_slow: 500ms
    keep_errors: true

# Each node keeps its own, which outlasts the pod. Choose a file system that no storage server uses.
history:
  enabled: true
  hostPath: /var/lib/borehole-history
  maxSize: 1GiB
  maxAge: 7d

# Where live findings go, such as http://alertmanager.monitoring:9093
alertmanagers: []

# With none of these, every server that a profile recognises is traced.
pods:
  namespaces: []
  labels: []  # KEY or KEY=VALUE
  annotations: []

# One trace across nodes. It costs the servers more: see docs/performance.md.
peers:
  enabled: true
  port: 4319
  existingSecret: ""  # has the key `secret`; without it the chart makes one, and keeps it on upgrades

metrics:
  enabled: true
  port: 9464
  allowFrom: [monitoring]  # the namespaces whose pods may read the metrics, which name buckets, users and clients

# Admits only the agents to the peers' port, and only metrics.allowFrom to the metrics.
networkPolicy:
  enabled: true

# With false, the agent gets only these capabilities.
privileged: true
capabilities: [BPF, PERFMON, SYS_PTRACE, DAC_READ_SEARCH, CHECKPOINT_RESTORE, SYS_NICE]

# An agent that is throttled loses events. --max-cpu, in extraArgs, lowers the rates instead.
resources:
  requests:
    cpu: 100m
    memory: 256Mi
  limits:
    cpu: "2"
    memory: 1Gi

extraArgs: []
# For what must not be in a ConfigMap, such as BOREHOLE_TARGET_HEADERS and BOREHOLE_REDACT_KEY.
env: []
extraVolumes: []
extraVolumeMounts: []

nodeSelector:
  kubernetes.io/os: linux
affinity: {}
# Storage nodes are often tainted.
tolerations:
  - operator: Exists
priorityClassName: ""
podAnnotations: {}
