{{- $monitor := .Values.podMonitor | default dict }}
{{- if $monitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ .Release.Name }}
  labels: {{ toJson (merge (include "stoke.labels" . | fromYaml) ($monitor.labels | default dict)) }}
spec:
  selector:
    matchLabels: {{- include "stoke.labels" . | nindent 6 }}
  podTargetLabels: [app.kubernetes.io/component]
  podMetricsEndpoints:
    {{- range list "peers" "http" }}
    - {port: {{ . }}, interval: {{ $monitor.interval | default "30s" }}}
    {{- end }}
{{- end }}
