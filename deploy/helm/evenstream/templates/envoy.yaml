{{- $part := dict "root" . "name" "envoy" }}
{{- $values := .Values.envoy }}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "evenstream.metadata" $part | nindent 2 }}
data:
  envoy.yaml: | {{- include "evenstream.envoyConfig" . | nindent 4 }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "evenstream.metadata" $part | nindent 2 }}
spec:
  replicas: {{ $values.replicas }}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  # A stream may be moved by each Envoy that stops. This gives it time to gain a token between two moves.
  minReadySeconds: 30
  selector:
    matchLabels: {{- include "evenstream.selector" $part | nindent 6 }}
  template:
    metadata:
      labels: {{ include "evenstream.podLabels" $part }}
      annotations:
        checksum/config: {{ include "evenstream.envoyConfig" . | sha256sum | quote }}
        {{- with $values.podAnnotations }}{{ toYaml . | nindent 8 }}{{ end }}
    spec:
      {{- include "evenstream.pod" $part | nindent 6 }}
      containers:
        - {{- include "evenstream.container" $part | nindent 10 }}
          command: [/usr/local/bin/envoy]
          args: [--config-path, /etc/envoy/envoy.yaml, --concurrency, {{ quote $values.concurrency }}, --disable-hot-restart]
          ports:
            - {name: grpc, containerPort: 50051}
          resources: {{ toJson $values.resources }}
          # Not gRPC probes: those would pass through to a backend.
          readinessProbe:
            tcpSocket: {port: grpc}
            periodSeconds: 5
          livenessProbe:
            tcpSocket: {port: grpc}
            failureThreshold: 6
          # Once the Service has dropped this pod, gateways resume its streams through another.
          lifecycle:
            preStop:
              sleep: {seconds: 5}
          volumeMounts:
            - {name: config, mountPath: /etc/envoy, readOnly: true}
      volumes:
        - name: config
          configMap: {name: {{ include "evenstream.name" $part }}}
---
apiVersion: v1
kind: Service
metadata: {{- include "evenstream.metadata" $part | nindent 2 }}
spec:
  selector: {{- include "evenstream.selector" $part | nindent 4 }}
  ports:
    - {name: grpc, port: 50051, targetPort: grpc, appProtocol: kubernetes.io/h2c}
