{{- define "a2ad.selector" -}}
app.kubernetes.io/name: a2ad
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "a2ad.metadata" -}}
name: {{ .Release.Name | quote }}
labels:
  {{- include "a2ad.selector" . | nindent 2 }}
  app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* The name differs, so that nothing which selects the server's pods selects a worker. */}}
{{- define "a2ad.workerSelector" -}}
app.kubernetes.io/name: a2ad-worker
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "a2ad.format" -}}
{{ index .Chart.Annotations "a2ad/format" }}
{{- end }}

{{/* This is empty unless the old replicas must stop first. Earlier charts did not record their format. */}}
{{- define "a2ad.stopsOldReplicasFirst" -}}
{{- $running := lookup "apps/v1" "Deployment" .Release.Namespace .Release.Name -}}
{{- $format := dig "metadata" "annotations" "a2ad/format" "" $running -}}
{{- if or .Values.stopOldReplicasFirst (and $running (ne $format (include "a2ad.format" .))) -}}
true
{{- end -}}
{{- end }}

{{- define "a2ad.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{- define "a2ad.serviceUrl" -}}
http://{{ .Release.Name }}.{{ .Release.Namespace }}.svc:{{ int .Values.service.port }}
{{- end }}

{{- define "a2ad.podSettings" -}}
# A Service named a2ad would otherwise add A2AD_* variables, which is where a2ad reads its settings.
enableServiceLinks: false
automountServiceAccountToken: false
imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
securityContext:
  runAsNonRoot: true
  fsGroup: 65532
  seccompProfile:
    type: RuntimeDefault
{{- end }}

{{- define "a2ad.containerSecurity" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities:
  drop: [ALL]
{{- end }}
