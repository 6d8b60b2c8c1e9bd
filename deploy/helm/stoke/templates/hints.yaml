{{- $name := printf "%s-hints" .Release.Name }}
{{- $hints := .Values.hints }}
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
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "7070"}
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
            - --webhook-listen=:8443
            - --webhook-cert=/etc/stoke-webhook/tls.crt
            - --webhook-key=/etc/stoke-webhook/tls.key
            {{- end }}
          ports: [{name: http, containerPort: 7070}, {name: webhook, containerPort: 8443}]
          # The delay lets daemons find a new copy and report before it is asked.
          readinessProbe: {httpGet: {path: /readyz, port: http}, initialDelaySeconds: 10}
          livenessProbe: {httpGet: {path: /healthz, port: http}}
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
        - {name: webhook, secret: {secretName: {{ .Release.Name }}-webhook}}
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
