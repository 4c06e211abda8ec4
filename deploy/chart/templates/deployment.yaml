{{- /* `helm upgrade --reuse-values` from a chart without these values leaves them unset. */ -}}
{{- $admin := .Values.admin | default dict -}}
{{- $workers := .Values.workers | default dict -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "a2ad.metadata" . | nindent 2 }}
  annotations:
    a2ad/format: {{ include "a2ad.format" . | quote }}
spec:
  replicas: {{ .Values.replicas }}
  strategy:
    {{- if include "a2ad.stopsOldReplicasFirst" . }}
    # A new replica waits for the old ones' leases to end, so a rolling update would never begin.
    type: Recreate
    {{- else }}
    type: RollingUpdate
    rollingUpdate:
      maxUnavailable: 0
      maxSurge: 1
    {{- end }}
  selector:
    matchLabels:
      {{- include "a2ad.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "a2ad.selector" . | nindent 8 }}
      annotations: {{ toJson .Values.podAnnotations }}
    spec:
      # 5 s of delay, the drain, 5 s to flush and exit, and 5 s to spare.
      terminationGracePeriodSeconds: {{ add .Values.drainSeconds 15 }}
      {{- include "a2ad.podSettings" . | nindent 6 }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "a2ad.selector" . | nindent 14 }}
      containers:
        - name: a2ad
          image: {{ include "a2ad.image" . | quote }}
          args: {{ prepend .Values.args "serve" | toJson }}
          env:
            # These take IPv4 too, and IPv4 alone on a node without IPv6.
            - name: A2AD_LISTEN
              value: "[::]:50051"
            - name: A2AD_METRICS_LISTEN
              value: "[::]:9090"
            - name: A2AD_LOG_FORMAT
              value: json
            - name: A2AD_PUBLIC_URL
              value: {{ .Values.publicUrl | default (include "a2ad.serviceUrl" .) | quote }}
            # Proxies take a moment to learn that a pod is leaving.
            - name: A2AD_DRAIN_DELAY
              value: 5s
            - name: A2AD_DRAIN
              value: {{ int .Values.drainSeconds }}s
            - name: A2AD_MAX_CONNECTION_AGE
              value: {{ .Values.maxConnectionAge | quote }}
            - name: A2AD_STORE
              valueFrom:
                secretKeyRef:
                  name: {{ required "database.secret must name a Secret" .Values.database.secret | quote }}
                  key: {{ .Values.database.key | quote }}
            {{- if .Values.apiKeys.secret }}
            - name: A2AD_API_KEYS
              value: /etc/a2ad/api-keys/keys
            {{- end }}
            {{- if $admin.enabled }}
            - name: A2AD_ADMIN_LISTEN
              value: "{{ required "admin.host must be an address" $admin.host }}:50052"
            {{- if $admin.operators }}
            - name: A2AD_OPERATOR
              value: {{ join "," $admin.operators | quote }}
            {{- else if .Values.apiKeys.secret }}
            {{- fail "admin.operators must list who may use the admin port, such as key:root" }}
            {{- end }}
            {{- end }}
            {{- if and $workers.enabled (not $workers.agent) }}
            - name: A2AD_ALLOW_WORKER
              value: {{ required "workers.caller must say whose key the workers have, such as key:fleet" $workers.caller | quote }}
            {{- end }}
            {{- range .Values.env }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - name: a2a
              containerPort: 50051
            - name: metrics
              containerPort: 9090
            {{- if $admin.enabled }}
            - name: admin
              containerPort: 50052
            {{- end }}
          # Not gRPC probes: Linkerd exempts only HTTP ones from a policy that asks for a mesh identity.
          startupProbe:
            httpGet:
              port: 50051
              path: /healthz
            periodSeconds: 1
            # A migration answers no probe and would start over if it were killed, so it gets a day.
            # A start that cannot succeed exits by itself.
            failureThreshold: 86400
          # Not the readiness check: restarting every replica would not bring a database back.
          livenessProbe:
            httpGet:
              port: 50051
              path: /healthz
            timeoutSeconds: 5
          readinessProbe:
            httpGet:
              port: 50051
              path: /readyz
            periodSeconds: 2
          resources: {{ toJson .Values.resources }}
          securityContext:
            {{- include "a2ad.containerSecurity" . | nindent 12 }}
          volumeMounts:
            - name: tmp
              mountPath: /tmp
            {{- if .Values.apiKeys.secret }}
            - name: api-keys
              mountPath: /etc/a2ad/api-keys
              readOnly: true
            {{- end }}
            {{- range .Values.volumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - name: tmp
          emptyDir: {}
        {{- if .Values.apiKeys.secret }}
        - name: api-keys
          secret:
            secretName: {{ .Values.apiKeys.secret | quote }}
            defaultMode: 0440
            items:
              - key: {{ .Values.apiKeys.key | quote }}
                path: keys
        {{- end }}
        {{- range .Values.volumes }}
        - {{ toJson . }}
        {{- end }}
