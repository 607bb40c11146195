# The chart with its defaults. docs/install.md says what to change, and how to make the peers' secret.
apiVersion: v1
kind: Namespace
metadata:
  name: borehole
  labels:
    pod-security.kubernetes.io/enforce: privileged
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: borehole
  namespace: "borehole"
  labels:
    app.kubernetes.io/name: borehole
    app.kubernetes.io/instance: "borehole"
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: borehole
      app.kubernetes.io/instance: "borehole"
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: borehole
              app.kubernetes.io/instance: "borehole"
      ports:
        - port: 4319
# Name here the namespaces that may read the metrics.
    - from:
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: "monitoring"
      ports:
        - port: 9464
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: borehole
  namespace: "borehole"
  labels:
    app.kubernetes.io/name: borehole
    app.kubernetes.io/instance: "borehole"
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: borehole
  namespace: "borehole"
  labels:
    app.kubernetes.io/name: borehole
    app.kubernetes.io/instance: "borehole"
data:
  borehole.toml: |
    [target]
    keep_errors = true
    keep_slow = "500ms"
    sample_rate = 0.01
---
# Each agent asks only for its node's pods, but a role cannot say so.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: borehole.borehole
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: borehole.borehole
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: borehole.borehole
subjects:
  - kind: ServiceAccount
    name: borehole
    namespace: "borehole"
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: borehole
  namespace: "borehole"
  labels:
    app.kubernetes.io/name: borehole
    app.kubernetes.io/instance: "borehole"
rules:
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: borehole
  namespace: "borehole"
  labels:
    app.kubernetes.io/name: borehole
    app.kubernetes.io/instance: "borehole"
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: borehole
subjects:
  - kind: ServiceAccount
    name: borehole
    namespace: "borehole"
---
apiVersion: v1
kind: Service
metadata:
  name: borehole
  namespace: "borehole"
  labels:
    app.kubernetes.io/name: borehole
    app.kubernetes.io/instance: "borehole"
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: borehole
    app.kubernetes.io/instance: "borehole"
  ports:
    - name: peers
      port: 4319
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: borehole
  namespace: "borehole"
  labels:
    app.kubernetes.io/name: borehole
    app.kubernetes.io/instance: "borehole"
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: borehole
      app.kubernetes.io/instance: "borehole"
  updateStrategy:
    rollingUpdate:
      maxUnavailable: 10%
  template:
    metadata:
      labels:
        app.kubernetes.io/name: borehole
        app.kubernetes.io/instance: "borehole"
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9464"
    spec:
      serviceAccountName: borehole
      hostPID: true
      enableServiceLinks: false
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
      - operator: Exists
      containers:
        - name: borehole
          image: "borehole:0.1.0"
          imagePullPolicy: IfNotPresent
          args:
            - run
            - --config=/etc/borehole/borehole.toml
            - --k8s-node=$(NODE_NAME)
            - --metrics-listen=[$(POD_IP)]:9464
            - --peer-listen=[$(POD_IP)]:4319
            - --peer=k8s:borehole/borehole
            - --peer-secret=/etc/borehole-peers/secret
            - "--history-max-size=1GiB"
            - "--history-max-age=7d"
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            - name: POD_IP
              valueFrom:
                fieldRef:
                  fieldPath: status.podIP
          securityContext:
            readOnlyRootFilesystem: true
            privileged: true
          ports:
            - name: metrics
              containerPort: 9464
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
            failureThreshold: 6
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            limits:
              cpu: "2"
              memory: 1Gi
            requests:
              cpu: 100m
              memory: 256Mi
          volumeMounts:
            - {name: settings, mountPath: /etc/borehole, readOnly: true}
            - {name: control, mountPath: /run/borehole}
            - {name: state, mountPath: /var/lib/borehole}
            - {name: history, mountPath: /var/lib/borehole/history}
            - {name: peers, mountPath: /etc/borehole-peers, readOnly: true}
      volumes:
        - name: settings
          configMap:
            name: borehole
        - name: control
          emptyDir: {medium: Memory}
        - name: state
          emptyDir: {}
        - name: history
          hostPath:
            path: "/var/lib/borehole-history"
            type: DirectoryOrCreate
        - name: peers
          secret:
            secretName: borehole
            defaultMode: 256
