{{- if .Values.peers.enabled }}
{{- $name := include "borehole.name" . -}}
apiVersion: v1
kind: Service
{{ include "borehole.metadata" . }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    {{- include "borehole.labels" . | nindent 4 }}
  ports:
    - name: peers
      port: {{ .Values.peers.port }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ include "borehole.metadata" . }}
rules:
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
{{ include "borehole.metadata" . }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: {{ $name }}
subjects:
  - kind: ServiceAccount
    name: {{ $name }}
    namespace: {{ .Release.Namespace | quote }}
{{- if not .Values.peers.existingSecret }}
---
apiVersion: v1
kind: Secret
{{ include "borehole.metadata" . }}
data:
  secret: {{ lookup "v1" "Secret" .Release.Namespace $name | dig "data" "secret" (randAlphaNum 48 | b64enc) }}
{{- end }}
{{- end }}
