{{- $class := .Values.daemon.priorityClassName | default "" }}
{{- if and (dig "priorityQuota" true .Values.AsMap) (hasPrefix "system-" $class) }}
# It limits nothing. That it exists is what admits the pods.
apiVersion: v1
kind: ResourceQuota
metadata:
  name: {{ .Release.Name }}-priority
  labels: {{- include "stoke.labels" . | nindent 4 }}
spec:
  hard: {pods: 1G}
  scopeSelector:
    matchExpressions: [{scopeName: PriorityClass, operator: In, values: [{{ $class }}]}]
{{- end }}
