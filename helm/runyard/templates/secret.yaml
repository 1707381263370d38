{{- $name := include "runyard.name" . -}}
{{- $before := (lookup "v1" "Secret" .Release.Namespace (printf "%s-secrets" $name)).data | default dict -}}
{{- $before = merge ((lookup "v1" "Secret" .Release.Namespace (printf "%s-generated" $name)).data | default dict) $before -}}
{{- $secrets := dict -}}
{{- range include "runyard.generatedSecrets" . | fromYamlArray -}}
  {{- if not (hasKey $.Values.secrets.existing .) -}}
    {{- $_ := set $secrets . (get $before . | b64dec | default (randAlphaNum 43)) -}}
  {{- end -}}
{{- end -}}
{{- with $secrets.POSTGRES_PASSWORD -}}
  {{- $_ := set $secrets "DATABASE_URL" (printf "postgresql://runyard:%s@%s-postgresql:5432/runyard" . $name) -}}
{{- end -}}
{{- with $secrets.REDIS_PASSWORD -}}
  {{- $_ := set $secrets "REDIS_URL" (printf "redis://:%s@%s-redis:6379" . $name) -}}
{{- end -}}
apiVersion: v1
kind: Secret
metadata:
  {{- include "runyard.metadata" (list . "secrets") | nindent 2 }}
  annotations:
    # The data outlives an uninstall, so the secrets that open it must too.
    helm.sh/resource-policy: keep
data:
  {{- range $key, $value := mergeOverwrite $secrets .Values.secrets.values }}
  {{ $key }}: {{ b64enc $value | quote }}
  {{- end }}
{{- if not (or (hasKey .Values.secrets.existing "MESH_SECRET") (hasKey .Values.secrets.values "MESH_SECRET")) }}
---
# This secret opens what the database holds sealed. A tool that only renders the chart makes up a new one each time,
# and the API server must refuse that.
apiVersion: v1
kind: Secret
metadata:
  {{- include "runyard.metadata" (list . "generated") | nindent 2 }}
  annotations:
    helm.sh/resource-policy: keep
immutable: true
data:
  MESH_SECRET: {{ b64enc $secrets.MESH_SECRET | quote }}
{{- end }}
