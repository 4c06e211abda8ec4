{{- $workers := .Values.workers | default dict -}}
{{- if $workers.enabled -}}
{{- if not (or $workers.image $workers.command) -}}
{{- fail "workers.command must start the worker, unless workers.image names an image that does" -}}
{{- end -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: "{{ .Release.Name }}-workers"
  labels:
    {{- include "a2ad.workerSelector" . | nindent 4 }}
    app.kubernetes.io/managed-by: {{ .Release.Service }}
spec:
  replicas: {{ $workers.replicas }}
  # A worker has no port to probe, so a rollout goes on once a new one has stayed up this long.
  minReadySeconds: 10
  strategy:
    rollingUpdate:
      maxUnavailable: 0
      maxSurge: 1
  selector:
    matchLabels:
      {{- include "a2ad.workerSelector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "a2ad.workerSelector" . | nindent 8 }}
      annotations: {{ toJson $workers.podAnnotations }}
    spec:
      terminationGracePeriodSeconds: {{ int $workers.gracePeriodSeconds }}
      # This keeps the worker from being process 1, which misses TERM until it has installed a handler.
      shareProcessNamespace: true
      {{- include "a2ad.podSettings" . | nindent 6 }}
      containers:
        - name: worker
          image: {{ $workers.image | default (include "a2ad.image" .) | quote }}
          {{- with $workers.command }}
          command: {{ toJson . }}
          {{- end }}
          env:
            - name: A2AD_URL
              value: {{ include "a2ad.serviceUrl" . | quote }}
            - name: A2AD_AGENT
              value: {{ $workers.agent | quote }}
            {{- if $workers.apiKey.secret }}
            - name: A2AD_KEY
              valueFrom:
                secretKeyRef:
                  name: {{ $workers.apiKey.secret | quote }}
                  key: {{ $workers.apiKey.key | quote }}
            {{- end }}
            {{- range $workers.env }}
            - {{ toJson . }}
            {{- end }}
          resources: {{ toJson $workers.resources }}
          securityContext:
            {{- include "a2ad.containerSecurity" . | nindent 12 }}
          volumeMounts:
            - name: tmp
              mountPath: /tmp
            {{- range $workers.volumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - name: tmp
          emptyDir: {}
        {{- range $workers.volumes }}
        - {{ toJson . }}
        {{- end }}
{{- end }}
