{{- if .Values.serviceAccount.create }}
{{- $metadata := include "evenstream.metadata" (dict "root" . "name" "account") | fromYaml }}
{{- $own := dict "name" (include "evenstream.serviceAccount" .) "annotations" .Values.serviceAccount.annotations }}
apiVersion: v1
kind: ServiceAccount
metadata: {{ merge $own $metadata | toJson }}
automountServiceAccountToken: false
{{- end }}
