{{- if .Values.keeper.enabled }}
{{- $daemon := .Values.daemon }}
{{- $keeper := .Values.keeper }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ .Release.Name }}-keeper
  labels: {{- include "stoke.labels" . | nindent 4 }}
spec:
  # A new keeper is a new mount, and running pods keep the dead one. Drain a node,
  # then delete its keeper's pod.
  updateStrategy: {type: OnDelete}
  selector:
    matchLabels: {{- include "stoke.labels" . | nindent 6 }}
      app.kubernetes.io/component: keeper
  template:
    metadata:
      labels: {{- include "stoke.labels" . | nindent 8 }}
        app.kubernetes.io/component: keeper
      annotations: {{ toJson ($keeper.podAnnotations | default dict) }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # They would look like STOKE_ settings.
      hostPID: true # To see that a waiting reader was killed.
      priorityClassName: {{ $daemon.priorityClassName | quote }}
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      affinity: {{- include "stoke.nodeAffinity" . | nindent 8 }}
      nodeSelector: {{ toJson (ternary $daemon.nodeSelector $keeper.nodeSelector (kindIs "invalid" $keeper.nodeSelector)) }}
      tolerations: {{ toJson (ternary $daemon.tolerations $keeper.tolerations (kindIs "invalid" $keeper.tolerations)) }}
      containers:
        # It has no liveness probe, since a restart could only do harm.
        - name: stoke
          {{- include "stoke.image" . | nindent 10 }}
          args:
            - keep
            - --mount={{ $daemon.hostDir }}/models
            - --keeper={{ $daemon.hostDir }}/keeper.sock
            - --daemon-timeout={{ $keeper.daemonTimeout }}
          resources: {{ toJson $keeper.resources }}
          securityContext: {privileged: true} # For the mount, its propagation, and passthrough.
          volumeMounts:
            - {name: host, mountPath: {{ $daemon.hostDir }}, mountPropagation: Bidirectional}
      volumes:
        - {name: host, hostPath: {path: {{ $daemon.hostDir }}, type: DirectoryOrCreate}}
{{- end }}
