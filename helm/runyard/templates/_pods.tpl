{{/* The restricted pod security profile. Takes the user id. */}}
{{- define "runyard.restrictedPod" -}}
automountServiceAccountToken: false
# Service links would arrive as RUNYARD_* variables, which override settings.
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: {{ . }}
  runAsGroup: {{ . }}
  fsGroup: {{ . }}
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{- define "runyard.restrictedContainer" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{/* What all pods from Runyard's image share. Takes (list $ VALUES), with a service's values or the defaults. */}}
{{- define "runyard.pod" -}}
{{- include "runyard.restrictedPod" 10001 }}
{{- with (first .).Values.image.pullSecrets }}
imagePullSecrets: {{- toYaml . | nindent 2 }}
{{- end }}
{{- range $key, $value := pick (last .) "serviceAccountName" "nodeSelector" "tolerations" "affinity" }}
{{- if $value }}
{{ dict $key $value | toYaml }}
{{- end }}
{{- end }}
{{- end }}

{{- define "runyard.container" -}}
{{- $ := first . -}}
image: {{ printf "%s:%s" $.Values.image.repository ($.Values.image.tag | default $.Chart.AppVersion) | quote }}
imagePullPolicy: {{ $.Values.image.pullPolicy }}
resources: {{- toYaml (last .).resources | nindent 2 }}
{{ include "runyard.restrictedContainer" . }}
{{- end }}

{{/* Takes (list $ PATH). The kubelet has no client certificate, so under mutual TLS the pod asks itself. */}}
{{- define "runyard.probe" -}}
{{- $tls := (first .).Values.tls -}}
{{- if $tls.mutual -}}
exec:
  command:
    - python
    - -c
    - |
      import http.client, ssl, sys
      tls = ssl.create_default_context(cafile="/tls/ca.crt")
      tls.check_hostname = False
      tls.load_cert_chain("/tls/tls.crt", "/tls/tls.key")
      connection = http.client.HTTPSConnection("127.0.0.1:8080", context=tls)
      connection.request("GET", "{{ last . }}")
      sys.exit(connection.getresponse().status != 200)
{{- else -}}
httpGet: {path: {{ last . }}, port: http, scheme: {{ ternary "HTTP" "HTTPS" (empty $tls.secretName) }}}
{{- end }}
timeoutSeconds: 5
{{- end }}
