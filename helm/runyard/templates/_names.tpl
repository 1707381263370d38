{{/* The prefix of every name, short enough to leave room for the longest suffix. */}}
{{- define "runyard.name" -}}
{{- $name := ternary .Release.Name (printf "%s-runyard" .Release.Name) (contains "runyard" .Release.Name) -}}
{{- if gt (len $name) 40 }}{{ $name = printf "%s-%s" (trunc 33 $name) (sha256sum $name | trunc 6) }}{{ end -}}
{{- $name | replace "." "-" -}}
{{- end }}

{{/* This and the next three take (list $ COMPONENT). */}}
{{- define "runyard.selector" -}}
app.kubernetes.io/name: runyard
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* Pods that can serve side by side. A Service leaves out any other, which its database has left behind. */}}
{{- define "runyard.servingLabels" -}}
{{ include "runyard.selector" . }}
runyard-generation: "2"
{{- end }}

{{- define "runyard.metadata" -}}
{{- $ := first . -}}
name: {{ include "runyard.name" $ }}-{{ last . }}
namespace: {{ $.Release.Namespace | quote }}
labels:
  {{- include "runyard.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ $.Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ $.Release.Service }}
{{- end }}

{{/* A NetworkPolicy peer. */}}
{{- define "runyard.peer" -}}
- podSelector:
    matchLabels: {{- include "runyard.selector" . | nindent 6 }}
{{- end }}
