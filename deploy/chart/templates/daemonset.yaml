{{- $name := include "borehole.name" . -}}
apiVersion: apps/v1
kind: DaemonSet
{{ include "borehole.metadata" . }}
spec:
  selector:
    matchLabels:
      {{- include "borehole.labels" . | nindent 6 }}
  updateStrategy:
    rollingUpdate:
      maxUnavailable: 10%
  template:
    metadata:
      labels:
        {{- include "borehole.labels" . | nindent 8 }}
      annotations:
        prometheus.io/scrape: {{ quote .Values.metrics.enabled }}
        prometheus.io/port: {{ quote .Values.metrics.port }}
        {{- range $key, $value := .Values.podAnnotations }}
        {{ quote $key }}: {{ quote $value }}
        {{- end }}
    spec:
      serviceAccountName: {{ $name }}
      hostPID: true
      enableServiceLinks: false
      {{- range $key, $value := pick .Values "nodeSelector" "affinity" "tolerations" "priorityClassName" | merge (dict "imagePullSecrets" .Values.image.pullSecrets) }}
      {{- if $value }}
      {{- dict $key $value | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      containers:
        - name: borehole
          image: {{ print .Values.image.repository ":" (.Values.image.tag | default .Chart.AppVersion) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - run
            - --config=/etc/borehole/borehole.toml
            - --k8s-node=$(NODE_NAME)
            {{- range $kind, $chosen := .Values.pods }}
            {{- range $chosen }}
            - {{ print "--pod-" (trimSuffix "s" $kind) "=" . | quote }}
            {{- end }}
            {{- end }}
            {{- if .Values.metrics.enabled }}
            - --metrics-listen=[$(POD_IP)]:{{ .Values.metrics.port }}
            {{- end }}
            {{- if .Values.peers.enabled }}
            - --peer-listen=[$(POD_IP)]:{{ .Values.peers.port }}
            - --peer=k8s:{{ .Release.Namespace }}/{{ $name }}
            - --peer-secret=/etc/borehole-peers/secret
            {{- end }}
            {{- if .Values.history.enabled }}
            - {{ print "--history-max-size=" .Values.history.maxSize | quote }}
            - {{ print "--history-max-age=" .Values.history.maxAge | quote }}
            {{- else }}
            - --history=off
            {{- end }}
            {{- range .Values.alertmanagers }}
            - {{ print "--alertmanager=" . | quote }}
            {{- end }}
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            - name: POD_IP
              valueFrom:
                fieldRef:
                  fieldPath: status.podIP
            {{- with .Values.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          securityContext:
            readOnlyRootFilesystem: true
            {{- if .Values.privileged }}
            privileged: true
            {{- else }}
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
              add: {{ toJson .Values.capabilities }}
            seccompProfile:
              type: RuntimeDefault
            # The usual profiles forbid reading another container's /proc entries.
            appArmorProfile:
              type: Unconfined
            seLinuxOptions:
              type: spc_t
            {{- end }}
          {{- if .Values.metrics.enabled }}
          ports:
            - name: metrics
              containerPort: {{ .Values.metrics.port }}
          {{- end }}
          readinessProbe:
            {{- if .Values.metrics.enabled }}
            httpGet: {path: /readyz, port: metrics}
            {{- else }}
            exec: {command: [borehole, status]}
            {{- end }}
            timeoutSeconds: 5
          livenessProbe:
            {{- if .Values.metrics.enabled }}
            httpGet: {path: /healthz, port: metrics}
            {{- else }}
            exec: {command: [borehole, status]}
            {{- end }}
            timeoutSeconds: 5
            failureThreshold: 6
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          volumeMounts:
            - {name: settings, mountPath: /etc/borehole, readOnly: true}
            - {name: control, mountPath: /run/borehole}
            - {name: state, mountPath: /var/lib/borehole}
            {{- if .Values.history.enabled }}
            - {name: history, mountPath: /var/lib/borehole/history}
            {{- end }}
            {{- if .Values.peers.enabled }}
            - {name: peers, mountPath: /etc/borehole-peers, readOnly: true}
            {{- end }}
            {{- with .Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - name: settings
          configMap:
            name: {{ $name }}
        - name: control
          emptyDir: {medium: Memory}
        - name: state
          emptyDir: {}
        {{- if .Values.history.enabled }}
        - name: history
          hostPath:
            path: {{ quote .Values.history.hostPath }}
            type: DirectoryOrCreate
        {{- end }}
        {{- if .Values.peers.enabled }}
        - name: peers
          secret:
            secretName: {{ .Values.peers.existingSecret | default $name }}
            defaultMode: 256
        {{- end }}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
