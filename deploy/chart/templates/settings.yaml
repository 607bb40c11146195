{{- /* Helm's toToml would write 100 as 100.0. */}}
{{- define "borehole.key" }}{{ ternary . (toJson .) (regexMatch "^[A-Za-z0-9_-]+$" .) }}{{ end }}
{{- define "borehole.table" }}
{{- range $key, $value := .table }}
{{- if not (or (kindIs "map" $value) (kindIs "invalid" $value) (eq (toString $value) "")) }}
{{ include "borehole.key" $key }} = {{ toJson $value }}
{{- end }}
{{- end }}
{{- range $key, $value := .table }}
{{- if kindIs "map" $value }}
{{- $path := append $.path (include "borehole.key" $key) }}
[{{ join "." $path }}]
{{- include "borehole.table" (dict "table" $value "path" $path) }}
{{- end }}
{{- end }}
{{- end -}}
apiVersion: v1
kind: ConfigMap
{{ include "borehole.metadata" . }}
data:
  borehole.toml: |
    {{- include "borehole.table" (dict "table" .Values.settings "path" list) | trim | nindent 4 }}
