{{- $name := printf "%s-daemon" .Release.Name }}
{{- $daemon := .Values.daemon }}
# The daemon never calls the Kubernetes API. This account is only for cloud roles.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  labels: {{- include "stoke.labels" . | nindent 4 }}
  annotations: {{- toYaml $daemon.serviceAccountAnnotations | nindent 4 }}
automountServiceAccountToken: false
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
  labels: {{- include "stoke.labels" . | nindent 4 }}
data:
  stoke.yaml: | {{- include "stoke.config" . | nindent 4 }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ $name }}
  labels: {{- include "stoke.labels" . | nindent 4 }}
spec:
  {{- if .Values.keeper.enabled }}
  # Never two on a node at once: they would share its cache.
  updateStrategy: {type: RollingUpdate, rollingUpdate: {maxSurge: 0, maxUnavailable: 10%}}
  {{- else }}
  # A new daemon is a new mount, and running pods keep the dead one. Drain a node,
  # then delete its daemon's pod.
  updateStrategy: {type: OnDelete}
  {{- end }}
  selector:
    matchLabels: {{- include "stoke.labels" . | nindent 6 }}
      app.kubernetes.io/component: daemon
  template:
    metadata:
      labels: {{- include "stoke.labels" . | nindent 8 }}
        app.kubernetes.io/component: daemon
      annotations:
        stoke.dev/config: {{ include "stoke.config" . | sha256sum | quote }} # A change rolls the pods.
        prometheus.io/scrape: "true"
        prometheus.io/port: "7071"
        {{- include "stoke.annotations" (list . $daemon.podAnnotations) | nindent 8 }}
    spec:
      serviceAccountName: {{ $name }}
      enableServiceLinks: false # They would look like STOKE_ settings.
      hostPID: true # To see that a waiting reader was killed.
      priorityClassName: {{ $daemon.priorityClassName | quote }}
      {{- with $daemon.runtimeClassName }}
      runtimeClassName: {{ . }}
      {{- end }}
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      affinity: {{- include "stoke.nodeAffinity" . | nindent 8 }}
      nodeSelector: {{ toJson $daemon.nodeSelector }}
      tolerations: {{ toJson $daemon.tolerations }}
      containers:
        - name: stoke
          {{- include "stoke.image" . | nindent 10 }}
          args:
            - serve
            - --config=/etc/stoke/stoke.yaml
            - --mount={{ $daemon.hostDir }}/models
            {{- if .Values.keeper.enabled }}
            - --keeper={{ $daemon.hostDir }}/keeper.sock
            {{- end }}
            {{- range $daemon.cacheDisks }}
            - {{ printf "--cache-disk=%s" . | quote }}
            {{- end }}
            - --listen=:7071
            - --token-file=/etc/stoke-token/token
            - --hints=http://{{ .Release.Name }}-hints-all.{{ .Release.Namespace }}.svc:7070
            {{- if .Values.csi.enabled }}
            - --csi-socket={{ $daemon.kubeletDir }}/plugins_registry/csi.stoke.dev.sock
            {{- end }}
          env:
            - {name: STOKE_SOCKET, value: {{ $daemon.hostDir }}/run/stoke.sock}
            - name: STOKE_NODE
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            # See the GPUs without taking one.
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: "compute,utility"}
            {{- if $daemon.driverDir }}
            - {name: LD_LIBRARY_PATH, value: /usr/local/nvidia/lib64}
            {{- end }}
            {{- range $daemon.extraEnv }}
            - {{ toJson . }}
            {{- end }}
          {{- with $daemon.envSecret }}
          envFrom: [{secretRef: {name: {{ . }}}}]
          {{- end }}
          ports: [{name: peers, containerPort: 7071}]
          # It outlasts the wait for the keeper.
          startupProbe: {httpGet: {path: /healthz, port: peers}, periodSeconds: 1, timeoutSeconds: 5, failureThreshold: 900}
          readinessProbe: {httpGet: {path: /readyz, port: peers}, periodSeconds: 5, timeoutSeconds: 5}
          livenessProbe: {httpGet: {path: /healthz, port: peers}, timeoutSeconds: 10, failureThreshold: 6}
          resources: {{ include "stoke.daemonResources" . }}
          securityContext: {privileged: true} # For volumes, and without a keeper for the mount.
          volumeMounts:
            - {name: config, mountPath: /etc/stoke, readOnly: true}
            - {name: token, mountPath: /etc/stoke-token, readOnly: true}
            {{- if $daemon.tokensSecret }}
            - {name: tokens, mountPath: /etc/stoke-tokens, readOnly: true}
            {{- end }}
            - {name: cache, mountPath: /var/cache/stoke}
            {{- range $i, $dir := $daemon.cacheDisks }}
            - {name: cache-disk-{{ $i }}, mountPath: {{ $dir | quote }}}
            {{- end }}
            - {name: host, mountPath: {{ $daemon.hostDir }}, mountPropagation: Bidirectional}
            {{- if .Values.csi.enabled }}
            - {name: pods, mountPath: {{ $daemon.kubeletDir }}/pods, mountPropagation: Bidirectional}
            - {name: plugins, mountPath: {{ $daemon.kubeletDir }}/plugins_registry}
            {{- end }}
            {{- if $daemon.driverDir }}
            - {name: driver, mountPath: /usr/local/nvidia, readOnly: true, mountPropagation: HostToContainer}
            - {name: devices, mountPath: /dev} # A container's own has only the devices that were there at its start.
            {{- end }}
            {{- range $daemon.extraVolumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - {name: config, configMap: {name: {{ $name }}}}
        {{- include "stoke.tokenVolume" . | nindent 8 }}
        {{- with $daemon.tokensSecret }}
        - {name: tokens, secret: {secretName: {{ . }}}}
        {{- end }}
        - {name: cache, hostPath: {path: {{ $daemon.cacheDir }}, type: DirectoryOrCreate}}
        {{- range $i, $dir := $daemon.cacheDisks }}
        - {name: cache-disk-{{ $i }}, hostPath: {path: {{ $dir | quote }}, type: DirectoryOrCreate}}
        {{- end }}
        - {name: host, hostPath: {path: {{ $daemon.hostDir }}, type: DirectoryOrCreate}}
        {{- if .Values.csi.enabled }}
        - {name: pods, hostPath: {path: {{ $daemon.kubeletDir }}/pods, type: Directory}}
        - {name: plugins, hostPath: {path: {{ $daemon.kubeletDir }}/plugins_registry, type: Directory}}
        {{- end }}
        {{- with $daemon.driverDir }}
        - {name: driver, hostPath: {path: {{ . | quote }}, type: DirectoryOrCreate}}
        - {name: devices, hostPath: {path: /dev, type: Directory}}
        {{- end }}
        {{- range $daemon.extraVolumes }}
        - {{ toJson . }}
        {{- end }}

---
# Each pod reaches the daemon on its own node here, as its HF_ENDPOINT.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "stoke.labels" . | nindent 4 }}
spec:
  internalTrafficPolicy: Local
  selector: {{- include "stoke.labels" . | nindent 4 }}
    app.kubernetes.io/component: daemon
  ports: [{name: http, port: 7071}]
