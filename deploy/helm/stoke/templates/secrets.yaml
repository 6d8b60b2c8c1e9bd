{{- if and (include "stoke.blind" .) (or .Values.hints.webhook (not .Values.tokenSecret)) }}
{{- $name := printf "%s-secrets" .Release.Name }}
{{- $webhook := printf "%s-webhook" .Release.Name }}
{{- $hints := .Values.hints }}
# The job below fills it once. What the chart leaves out, applying the chart again leaves alone.
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{- include "stoke.labels" . | nindent 4 }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  labels: {{- include "stoke.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
  labels: {{- include "stoke.labels" . | nindent 4 }}
rules: [{apiGroups: [""], resources: [secrets], resourceNames: [{{ $name }}], verbs: [get, update]}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}
  labels: {{- include "stoke.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects: [{kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace }}}]
{{- if $hints.webhook }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
  labels: {{- include "stoke.labels" . | nindent 4 }}
rules:
  - {apiGroups: [admissionregistration.k8s.io], resources: [mutatingwebhookconfigurations], resourceNames: [{{ $webhook }}], verbs: [patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}
  labels: {{- include "stoke.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}}
subjects: [{kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace }}}]
{{- end }}
---
apiVersion: batch/v1
kind: Job
metadata:
  # A job cannot be changed, so other settings make another.
  name: {{ $name }}-{{ toJson (list .Chart.Version .Values.image $hints.webhook $hints.nodeSelector $hints.tolerations) | sha256sum | trunc 8 }}
  labels: {{- include "stoke.labels" . | nindent 4 }}
spec:
  template:
    spec:
      restartPolicy: OnFailure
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
            - fill-secrets
            - {{ .Release.Namespace | quote }}
            - {{ $name }}
            - {{ .Release.Name }}-hints.{{ .Release.Namespace }}.svc
            {{- if $hints.webhook }}
            - {{ $webhook }}
            {{- end }}
          resources: {requests: {cpu: 10m, memory: 32Mi}, limits: {memory: 128Mi}}
          securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
{{- end }}
