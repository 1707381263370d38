{{- /* What values.schema.json cannot say. */ -}}
{{- $tls := .Values.tls -}}
{{- if eq (empty $tls.secretName) (not $tls.allowPlaintext) -}}
  {{- fail "set either tls.secretName, or tls.allowPlaintext if a service mesh encrypts for you; values-trial.yaml needs no other input" -}}
{{- end -}}
{{- if and $tls.mutual (not $tls.secretName) }}{{ fail "tls.mutual needs tls.secretName" }}{{ end -}}
{{- with .Values.ingress -}}
  {{- if and .enabled (not .host) }}{{ fail "ingress.enabled needs ingress.host" }}{{ end -}}
  {{- if and .enabled (not (or .tlsSecretName .tlsEndsEarlier)) -}}
    {{- fail "keys would reach the Ingress unencrypted: set ingress.tlsSecretName or ingress.tlsEndsEarlier" -}}
  {{- end -}}
{{- end -}}
{{- if and .Values.serviceMonitor.enabled .Values.networkPolicy.enabled (not .Values.networkPolicy.metricsFrom) -}}
  {{- fail "serviceMonitor.enabled needs networkPolicy.metricsFrom, or Prometheus is shut out" -}}
{{- end -}}
{{- if and .Values.trial.qdrant.enabled .Values.config.qdrant_url -}}
  {{- fail "config.qdrant_url is set, so turn trial.qdrant.enabled off" -}}
{{- end -}}

{{- $used := list -}}
{{- range $service, $_ := .Files.Get "files/services.yaml" | fromYaml -}}
  {{- if and (ne $service "orchestrator") (include "runyard.values" (list $ $service) | fromYaml).autoscaling.queueAgeSeconds -}}
    {{- fail "only the orchestrator has a queue: set queueAgeSeconds under services.orchestrator.autoscaling" -}}
  {{- end -}}
  {{- $used = concat $used (include "runyard.secretNames" (list $ $service) | fromYamlArray) -}}
{{- end -}}
{{- $trial := without (include "runyard.generatedSecrets" . | fromYamlArray) "ADMIN_KEY" "MESH_SECRET" -}}
{{- range $source, $secrets := .Values.secrets -}}
  {{- range $name, $_ := $secrets -}}
    {{- if has $name $trial -}}
      {{- fail (printf "secrets.%s.%s is set, so turn that store off under `trial`" $source $name) -}}
    {{- else if not (has $name $used) -}}
      {{- fail (printf "no service uses secrets.%s.%s: is it misspelt, or missing from `config`?" $source $name) -}}
    {{- else if and (eq $source "values") (hasKey $.Values.secrets.existing $name) -}}
      {{- fail (printf "%s is in both secrets.values and secrets.existing" $name) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
