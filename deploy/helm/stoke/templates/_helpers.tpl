{{- define "stoke.labels" -}}
app.kubernetes.io/name: stoke
app.kubernetes.io/instance: {{ .Release.Name }}
{{- end }}

{{- define "stoke.image" -}}
image: {{ printf "%s:%v" .Values.image.repository .Values.image.tag | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{- define "stoke.tokenVolume" -}}
- name: token
  secret: {secretName: {{ .Values.tokenSecret | default (printf "%s-token" .Release.Name) }}}
{{- end }}

{{- define "stoke.config" -}}
{{- $source := .Values.source | required "set source, like --set source=s3://bucket/prefix" }}
{{- toYaml (merge (dict "source" $source) .Values.daemon.config) }}
{{- end }}
