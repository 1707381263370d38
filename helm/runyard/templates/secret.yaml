{{- $name := include "runyard.name" . -}}
{{- $before := (lookup "v1" "Secret" .Release.Namespace (printf "%s-secrets" $name)).data | default dict -}}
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
