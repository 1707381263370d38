{{/* Unless they say otherwise, these take (list $ SERVICE) and give YAML. */}}

{{/* The service's values over the defaults. mergeOverwrite keeps a `false`, which merge would lose. */}}
{{- define "runyard.values" -}}
{{- $ := first . -}}
{{- mergeOverwrite (deepCopy $.Values.defaults) (get $.Values.services (last .) | default dict | deepCopy) | toYaml -}}
{{- end }}

{{/* Its part of `config`. */}}
{{- define "runyard.ownConfig" -}}
{{- $ := first . -}}
{{- $mesh := $.Files.Get "files/services.yaml" | fromYaml -}}
{{- $own := (get $mesh (last .)).settings -}}
{{- $config := deepCopy $.Values.config -}}
{{- range $other := $mesh -}}
  {{- range $other.settings -}}
    {{- if not (has . $own) }}{{ $config = omit $config . }}{{ end -}}
  {{- end -}}
{{- end -}}
{{- if eq (last .) "gateway" -}}
  {{- $config = pick $config "grpc" "http" "limits" "drain_seconds" "log_level" -}}
{{- else if $config.credentials -}}
  {{- $_ := set $config "http" (pick ($config.http | default dict) "public_url") -}}
{{- else -}}
  {{- $config = omit $config "http" -}}
{{- end -}}
{{- toYaml $config -}}
{{- end }}

{{/* Its whole runyard.yaml. */}}
{{- define "runyard.config" -}}
{{- $ := first . -}}
{{- $service := last . -}}
{{- $name := include "runyard.name" $ -}}
{{- $peers := dict -}}
{{- range (get ($.Files.Get "files/services.yaml" | fromYaml) $service).calls -}}
  {{- $_ := set $peers . (printf "%s-%s:50051" $name .) -}}
{{- end -}}
{{- $config := dict "data_dir" "/data" "peers" $peers "grpc" (dict "listen" "0.0.0.0:50051") "http" (dict "listen" "0.0.0.0:8080") -}}
{{- if $.Values.tls.secretName -}}
  {{- $_ := set $config "tls" (dict "cert_file" "/tls/tls.crt" "key_file" "/tls/tls.key" "ca_file" "/tls/ca.crt" "require_client_cert" $.Values.tls.mutual) -}}
{{- else -}}
  {{- $_ := set $config "tls" (dict "allow_plaintext" true) -}}
{{- end -}}
{{- if ne $service "gateway" -}}
  {{- $auth := dict "admin_key" "${ADMIN_KEY}" "mesh_secret" "${MESH_SECRET}" -}}
  {{- $_ := merge $config (dict "database_url" "${DATABASE_URL}" "redis_url" "${REDIS_URL}" "auth" $auth) -}}
{{- end -}}
{{- if and (eq $service "retrieval") $.Values.trial.qdrant.enabled -}}
  {{- $_ := merge $config (dict "qdrant_url" (printf "http://%s-qdrant:6333" $name) "qdrant_api_key" "${QDRANT_API_KEY}") -}}
{{- end -}}
{{- mergeOverwrite (include "runyard.ownConfig" . | fromYaml) $config | toYaml -}}
{{- end }}

{{/* Takes $. The secrets that the chart makes up, as a YAML list. */}}
{{- define "runyard.generatedSecrets" -}}
{{- $names := list "ADMIN_KEY" "MESH_SECRET" -}}
{{- if .Values.trial.postgresql.enabled }}{{ $names = concat $names (list "POSTGRES_PASSWORD" "DATABASE_URL") }}{{ end -}}
{{- if .Values.trial.redis.enabled }}{{ $names = concat $names (list "REDIS_PASSWORD" "REDIS_URL") }}{{ end -}}
{{- if .Values.trial.qdrant.enabled }}{{ $names = append $names "QDRANT_API_KEY" }}{{ end -}}
{{- toYaml $names -}}
{{- end }}

{{/* The names of its secrets, as a YAML list. */}}
{{- define "runyard.secretNames" -}}
{{- $ := first . -}}
{{- $service := last . -}}
{{- $env := (include "runyard.values" . | fromYaml).env -}}
{{- $known := concat (keys $.Values.secrets.values $.Values.secrets.existing) (include "runyard.generatedSecrets" $ | fromYamlArray) -}}
{{- $names := list -}}
{{- range (get ($.Files.Get "files/services.yaml" | fromYaml) $service).keys -}}
  {{- if has . $known }}{{ $names = append $names . }}{{ end -}}
{{- end -}}
{{- range regexFindAll `\$?\$\{\w+(:-|\})` (include "runyard.config" .) -1 -}}
  {{- $name := regexFind `\w+` . -}}
  {{- if hasPrefix "$$" . -}}
  {{- else if has $name $known -}}
    {{- $names = append $names $name -}}
  {{- else if not (or (hasSuffix ":-" .) (hasKey $env $name)) -}}
    {{- fail (printf "the %s service needs %s: set secrets.values.%s or secrets.existing.%s" $service $name $name $name) -}}
  {{- end -}}
{{- end -}}
{{- $names | uniq | sortAlpha | toYaml -}}
{{- end }}

{{/* Takes (list $ NAME). Where that secret is, as a secretKeyRef. */}}
{{- define "runyard.secretRef" -}}
{{- $ := first . -}}
{{- $fixed := and (eq (last .) "MESH_SECRET") (not (hasKey $.Values.secrets.values "MESH_SECRET")) -}}
{{- get $.Values.secrets.existing (last .) | default (dict "name" (printf "%s-%s" (include "runyard.name" $) (ternary "generated" "secrets" $fixed)) "key" (last .)) | toJson -}}
{{- end }}

{{/* Those of its secrets that `secrets.values` holds. */}}
{{- define "runyard.secretValues" -}}
{{- $ := first . -}}
{{- $values := dict -}}
{{- range include "runyard.secretNames" . | fromYamlArray -}}
  {{- $_ := set $values . (get $.Values.secrets.values .) -}}
{{- end -}}
{{- toYaml $values -}}
{{- end }}

{{/* The TCP ports that it connects to outside the mesh, as a YAML list: those of every address that it is given. */}}
{{- define "runyard.outsidePorts" -}}
{{- $ := first . -}}
{{- $config := include "runyard.ownConfig" . | fromYaml -}}
{{- $ports := (get ($.Files.Get "files/services.yaml" | fromYaml) (last .)).ports | default list -}}
{{- if $config.ragie }}{{ $ports = append $ports 443 }}{{ end -}}
{{- $trial := and $.Values.trial.postgresql.enabled $.Values.trial.redis.enabled -}}
{{- if and (ne (last .) "gateway") (not $trial) }}{{ $ports = concat $ports $.Values.networkPolicy.storePorts }}{{ end -}}
{{- $text := cat (omit $config "http" | toYaml) "\n" (include "runyard.secretValues" .) "\n" (toYaml (include "runyard.values" . | fromYaml).env) -}}
{{- range regexFindAll `(\w+://|target: ['"]?(dns:///)?)[^/?\s'"]+` $text -1 -}}
  {{- $port := regexFind `:\d+$` . | trimPrefix ":" | default (get (dict "http" 80 "https" 443) (regexFind `^\w+` .)) -}}
  {{- if $port }}{{ $ports = append $ports $port }}{{ end -}}
{{- end -}}
{{- $ports | toStrings | uniq | sortAlpha | toYaml -}}
{{- end }}

{{/* How long it may take to stop: HTTP and gRPC drain in turn, and the tool service first finishes its writes. */}}
{{- define "runyard.stopSeconds" -}}
{{- $config := (first .).Values.config -}}
{{- $longest := 0 -}}
{{- if eq (last .) "tool" -}}
  {{- $longest = ($config.limits).tool_seconds | int | default 60 -}}
  {{- range regexFindAll `timeout_seconds: \d+` (toYaml $config.tools) -1 }}{{ $longest = max $longest (regexFind `\d+` .) }}{{ end -}}
{{- end -}}
{{- add $longest (mul 2 ($config.drain_seconds | int | default 20)) 15 -}}
{{- end }}
