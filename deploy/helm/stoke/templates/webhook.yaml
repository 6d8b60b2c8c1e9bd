{{- if .Values.hints.webhook }}
{{- $name := printf "%s-webhook" .Release.Name }}
{{- $host := printf "%s-hints.%s.svc" .Release.Name .Release.Namespace }}
{{- $data := (lookup "v1" "Secret" .Release.Namespace $name).data }}
{{- if not (include "stoke.blind" .) }}
{{- if not $data }}
{{- $ca := genCA $name 3650 }}
{{- $cert := genSignedCert $host nil (list $host) 3650 $ca }}
{{- $data = dict "ca.crt" (b64enc $ca.Cert) "tls.crt" (b64enc $cert.Cert) "tls.key" (b64enc $cert.Key) }}
{{- end }}
apiVersion: v1
kind: Secret
type: kubernetes.io/tls
metadata:
  name: {{ $name }}
  labels: {{- include "stoke.labels" . | nindent 4 }}
data: {{ toJson $data }}
{{- end }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: {{ $name }}
  labels: {{- include "stoke.labels" . | nindent 4 }}
webhooks:
  - name: affinity.stoke.dev
    failurePolicy: Ignore # A pod never waits on Stoke for more than the timeout.
    timeoutSeconds: 2
    sideEffects: None
    reinvocationPolicy: IfNeeded
    admissionReviewVersions: [v1]
    clientConfig:
      {{- with $data }}
      caBundle: {{ get . "ca.crt" }}
      {{- end }}
      service: {name: {{ .Release.Name }}-hints, namespace: {{ .Release.Namespace }}, path: /v1/webhook/pods}
    rules: [{apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}]
    matchConditions:
      - name: names-a-model
        expression: >-
          has(object.metadata.annotations) && 'stoke.dev/models' in object.metadata.annotations ||
          has(object.spec.volumes) && object.spec.volumes.exists(v, has(v.csi) && v.csi.driver == 'csi.stoke.dev')
{{- end }}
