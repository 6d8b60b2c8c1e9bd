{{- define "stoke.labels" -}}
app.kubernetes.io/name: stoke
app.kubernetes.io/instance: {{ .Release.Name }}
{{- end }}

{{- define "stoke.image" -}}
{{- $image := .Values.image -}}
image: {{ ternary (printf "%s:%v" $image.repository $image.tag) (printf "%s@%v" $image.repository $image.digest) (empty $image.digest) | quote }}
imagePullPolicy: {{ $image.pullPolicy }}
{{- end }}

{{/* Not empty under `helm template` and Argo CD, where lookup finds nothing. A job then makes the secrets. */}}
{{- define "stoke.blind" -}}
{{- if not (lookup "v1" "Namespace" "" "kube-system") }}true{{ end }}
{{- end }}

{{/* A pod waits until the keys in items are there. */}}
{{- define "stoke.tokenVolume" -}}
{{- $made := printf "%s-%s" .Release.Name (ternary "token" "secrets" (empty (include "stoke.blind" .))) -}}
- name: token
  secret: {secretName: {{ .Values.tokenSecret | default $made }}, items: [{key: token, path: token}]}
{{- end }}

{{- define "stoke.webhookVolume" -}}
- name: webhook
  secret:
    secretName: {{ .Release.Name }}-{{ ternary "webhook" "secrets" (empty (include "stoke.blind" .)) }}
    items: [{key: tls.crt, path: tls.crt}, {key: tls.key, path: tls.key}]
{{- end }}

{{/* The defaults are repeated for `helm upgrade --reuse-values`, which keeps those of an older chart. */}}
{{- define "stoke.config" -}}
{{- $source := .Values.source | required "set source, like --set source=s3://bucket/prefix" }}
{{- $config := dict "min-free" "20%" "memory-size" "2GiB" "keeper-timeout" "10m" }}
{{- range $key, $value := .Values.daemon.config }}
{{- $_ := set $config $key $value }}
{{- end }}
{{- toYaml (set $config "source" $source) }}
{{- end }}

{{/* The bytes of a size as Stoke or Kubernetes writes it, or 0 for a share. */}}
{{- define "stoke.bytes" -}}
{{- $text := ternary (toString .) (toString (int64 .)) (kindIs "string" .) | nospace | lower }}
{{- $number := regexFind "^[0-9.]*(e[0-9]+)?" $text }}
{{- $unit := trimPrefix $number $text | trimSuffix "b" }}
{{- $units := dict "" 1 "k" 1e3 "m" 1e6 "g" 1e9 "t" 1e12 "ki" 1024 "mi" 1048576 "gi" 1073741824 "ti" 1099511627776 }}
{{- mulf (float64 $number) (get $units $unit | default 0) | int64 }}
{{- end }}

{{/* The RAM tier cannot be reclaimed, so the request covers it, as far as a limit allows. */}}
{{- define "stoke.daemonResources" -}}
{{- $resources := deepCopy (.Values.daemon.resources | default dict) }}
{{- $tier := include "stoke.bytes" (get (include "stoke.config" . | fromYaml) "memory-size") }}
{{- $mebibytes := div (add (include "stoke.bytes" (dig "memory" 0 ($resources.requests | default dict))) $tier 1048575) 1048576 }}
{{- $request := printf "%dMi" $mebibytes }}
{{- $limit := dig "memory" 0 ($resources.limits | default dict) }}
{{- if and $limit (lt (include "stoke.bytes" $limit | int64) (mul $mebibytes 1048576)) }}
{{- $request = $limit }}
{{- end }}
{{- toJson (mergeOverwrite $resources (dict "requests" (dict "memory" $request))) }}
{{- end }}

{{/* It takes the chart and a workload's own annotations. An image that is always pulled may be new at each upgrade. */}}
{{- define "stoke.annotations" -}}
{{- $chart := first . }}
{{- if eq $chart.Values.image.pullPolicy "Always" }}
stoke.dev/upgrade: {{ $chart.Release.Revision | quote }}
{{- end }}
{{- with last . }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{/* The daemon and the keeper tolerate every taint, so this keeps them from nodes where they could never start. */}}
{{- define "stoke.nodeAffinity" -}}
nodeAffinity:
  requiredDuringSchedulingIgnoredDuringExecution:
    nodeSelectorTerms:
      - matchExpressions:
          - {key: kubernetes.io/os, operator: NotIn, values: [windows]}
          - {key: eks.amazonaws.com/compute-type, operator: NotIn, values: [fargate]}
          - {key: type, operator: NotIn, values: [virtual-kubelet]}
{{- end }}
