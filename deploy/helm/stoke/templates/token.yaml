{{- if not (or .Values.tokenSecret (include "stoke.blind" .)) }}
{{- $name := printf "%s-token" .Release.Name }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{- include "stoke.labels" . | nindent 4 }}
data:
  token: {{ dig "data" "token" (randAlphaNum 48 | b64enc) (lookup "v1" "Secret" .Release.Namespace $name) }}
{{- end }}
