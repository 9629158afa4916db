{{- if .Values.ingress.enabled }}
{{- $part := dict "root" . "name" "gateway" }}
{{- $values := .Values.ingress }}
{{- $host := required "Set ingress.host to the public name." $values.host }}
{{- if not (or (include "evenstream.hasKeys" .) .Values.apiKeys.allowAnonymous) }}
{{- fail "An ingress with no API key lets anyone in. Set apiKeys.values, apiKeys.existingSecret, apiKeys.fileSecret or apiKeys.allowAnonymous." }}
{{- end }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "evenstream.metadata" $part | nindent 2 }}
  annotations: {{ toJson $values.annotations }}
spec:
  {{- with $values.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with $values.tlsSecret }}
  tls:
    - {hosts: [{{ quote $host }}], secretName: {{ quote . }}}
  {{- end }}
  rules:
    - host: {{ quote $host }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service:
                name: {{ include "evenstream.name" $part }}
                port: {name: http}
{{- end }}
