{{- /* `dig` gives the defaults also to `helm upgrade --reuse-values`, which lacks newer values. */}}
{{- if dig "networkPolicy" "enabled" true .Values.AsMap }}
{{- $scrapers := and .Values.metrics.enabled (dig "allowFrom" (list "monitoring") .Values.metrics) -}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
{{ include "borehole.metadata" . }}
spec:
  podSelector:
    matchLabels:
      {{- include "borehole.labels" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    {{- if .Values.peers.enabled }}
    - from:
        - podSelector:
            matchLabels:
              {{- include "borehole.labels" . | nindent 14 }}
      ports:
        - port: {{ .Values.peers.port }}
    {{- end }}
    {{- /* A rule with an empty `from` would admit everyone. */}}
    {{- if $scrapers }}
    - from:
        {{- range $scrapers }}
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: {{ quote . }}
        {{- end }}
      ports:
        - port: {{ .Values.metrics.port }}
    {{- end }}
    {{- if not (or .Values.peers.enabled $scrapers) }} []{{ end }}
{{- end }}
