{{- define "borehole.name" -}}
{{ ternary .Release.Name (print .Release.Name "-borehole") (contains "borehole" .Release.Name) | trunc 58 | trimSuffix "-" }}
{{- end }}

{{- define "borehole.labels" -}}
app.kubernetes.io/name: borehole
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "borehole.metadata" -}}
metadata:
  name: {{ include "borehole.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "borehole.labels" . | nindent 4 }}
{{- end }}
