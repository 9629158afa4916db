{{- if .Values.networkPolicy.enabled }}
{{- $values := .Values.networkPolicy }}
{{- $gateways := dict "podSelector" (dict "matchLabels" (include "evenstream.selector" (dict "root" . "name" "gateway") | fromYaml)) }}
{{- $envoys := dict "podSelector" (dict "matchLabels" (include "evenstream.selector" (dict "root" . "name" "envoy") | fromYaml)) }}
{{- range $name := list "gateway" "envoy" "backend" }}
{{- $part := dict "root" $ "name" $name }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "evenstream.metadata" $part | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "evenstream.selector" $part | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    {{- if eq $name "gateway" }}
    - ports: [{port: http}]
      {{- with $values.httpFrom }}
      from: {{ concat . $values.metricsFrom | toJson }}
      {{- end }}
    {{- else if eq $name "envoy" }}
    - ports: [{port: grpc}]
      from: {{ prepend $values.grpcFrom $gateways | toJson }}
    {{- else }}
    - ports: [{port: grpc}]
      {{- /* Gateways ask each backend itself for its status, and to cancel. */}}
      from: [{{ toJson $envoys }}, {{ toJson $gateways }}]
    {{- with $values.metricsFrom }}{{/* An empty `from` would let everyone in. */}}
    - ports: [{port: metrics}]
      from: {{ toJson . }}
    {{- end }}
    {{- end }}
{{- end }}
{{- end }}
