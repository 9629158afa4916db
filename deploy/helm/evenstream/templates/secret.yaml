{{- if or .Values.apiKeys.values .Values.hubToken.value .Values.database.url }}
apiVersion: v1
kind: Secret
metadata: {{- include "evenstream.metadata" (dict "root" . "name" "secrets") | nindent 2 }}
data:
  {{- with .Values.apiKeys.values }}
  api-keys: {{ join "," . | b64enc | quote }}
  {{- end }}
  {{- with .Values.database.url }}
  database-url: {{ b64enc . | quote }}
  {{- end }}
  {{- with .Values.hubToken.value }}
  hub-token: {{ b64enc . | quote }}
  {{- end }}
{{- end }}
