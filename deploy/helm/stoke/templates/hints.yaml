{{- $name := printf "%s-hints" .Release.Name }}
{{- $hints := .Values.hints }}
{{- $webhookPort := $hints.webhookPort | default 10250 }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels: {{- include "stoke.labels" . | nindent 4 }}
spec:
  replicas: {{ $hints.replicas }}
  selector:
    matchLabels: {{- include "stoke.labels" . | nindent 6 }}
      app.kubernetes.io/component: hints
  template:
    metadata:
      labels: {{- include "stoke.labels" . | nindent 8 }}
        app.kubernetes.io/component: hints
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "7070"
        {{- include "stoke.annotations" (list . $hints.podAnnotations) | nindent 8 }}
    spec:
      serviceAccountName: {{ $name }}
      enableServiceLinks: false # They would look like STOKE_ settings.
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      nodeSelector: {{ toJson $hints.nodeSelector }}
      tolerations: {{ toJson $hints.tolerations }}
      securityContext: {runAsNonRoot: true, runAsUser: 65534, runAsGroup: 65534, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: stoke
          {{- include "stoke.image" . | nindent 10 }}
          args:
            - hints
            - --listen=:7070
            - --token-file=/etc/stoke-token/token
            - --kubernetes
            - --labels={{ ternary "auto" "off" $hints.labels }}
            {{- if $hints.webhook }}
            - --webhook-listen=:{{ $webhookPort }}
            - --webhook-cert=/etc/stoke-webhook/tls.crt
            - --webhook-key=/etc/stoke-webhook/tls.key
            {{- end }}
          ports: [{name: http, containerPort: 7070}, {name: webhook, containerPort: {{ $webhookPort }}}]
          # The delay lets daemons find a new copy and report before it is asked.
          readinessProbe: {httpGet: {path: /readyz, port: http}, initialDelaySeconds: 10, periodSeconds: 2, timeoutSeconds: 5}
          livenessProbe: {httpGet: {path: /healthz, port: http}, timeoutSeconds: 10}
          resources: {{ toJson $hints.resources }}
          securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: token, mountPath: /etc/stoke-token, readOnly: true}
            {{- if $hints.webhook }}
            - {name: webhook, mountPath: /etc/stoke-webhook, readOnly: true}
            {{- end }}
      volumes:
        {{- include "stoke.tokenVolume" . | nindent 8 }}
        {{- if $hints.webhook }}
        {{- include "stoke.webhookVolume" . | nindent 8 }}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "stoke.labels" . | nindent 4 }}
spec:
  selector: {{- include "stoke.labels" . | nindent 4 }}
    app.kubernetes.io/component: hints
  ports: [{name: http, port: 7070}, {name: webhook, port: 443, targetPort: webhook}]
---
# Daemons report to every address of this one.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-all
  labels: {{- include "stoke.labels" . | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "stoke.labels" . | nindent 4 }}
    app.kubernetes.io/component: hints
  ports: [{name: http, port: 7070}]
