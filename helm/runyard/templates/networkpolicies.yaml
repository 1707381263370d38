{{- if .Values.networkPolicy.enabled }}
{{- $mesh := .Files.Get "files/services.yaml" | fromYaml }}
{{- range $service, $shape := $mesh }}
{{- $this := list $ $service }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "runyard.metadata" $this | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "runyard.selector" $this | nindent 6 }}
  policyTypes: [Ingress, Egress]
  ingress:
    {{- if eq $service "gateway" }}
    - ports: [{protocol: TCP, port: 8080}]
      {{- with $.Values.networkPolicy.httpFrom }}
      from: {{- toYaml . | nindent 8 }}
      {{- end }}
    {{- else }}
    - ports: [{protocol: TCP, port: 50051}]
      from:
        {{- range $caller, $its := $mesh }}
        {{- if has $service $its.calls }}{{ include "runyard.peer" (list $ $caller) | nindent 8 }}{{ end }}
        {{- end }}
        - podSelector:
            matchLabels: {{ dict (printf "%s-client" $.Release.Name) "true" | toJson }}
        {{- with $.Values.networkPolicy.grpcFrom }}{{ toYaml . | nindent 8 }}{{ end }}
    {{- end }}
    {{- with $.Values.networkPolicy.metricsFrom }}
    - ports: [{protocol: TCP, port: 8080}]
      from: {{- toYaml . | nindent 8 }}
    {{- end }}
  egress:
    - ports: [{protocol: UDP, port: 53}, {protocol: TCP, port: 53}]
    {{- with $shape.calls }}
    - ports: [{protocol: TCP, port: 50051}]
      to:
        {{- range . }}{{ include "runyard.peer" (list $ .) | nindent 8 }}{{ end }}
    {{- end }}
    {{- range $store, $its := $.Files.Get "files/stores.yaml" | fromYaml }}
    {{- if and (get $.Values.trial $store).enabled (has $service $its.clients) }}
    - ports: [{protocol: TCP, port: {{ $its.port }}}]
      to: {{- include "runyard.peer" (list $ $store) | nindent 8 }}
    {{- end }}
    {{- end }}
    {{- with include "runyard.outsidePorts" $this | fromYamlArray }}
    # A NetworkPolicy cannot name a host, so what lies outside the mesh is allowed by port.
    - ports:
        {{- range . }}
        - {protocol: TCP, port: {{ . }}}
        {{- end }}
    {{- end }}
    {{- with (include "runyard.values" $this | fromYaml).egress }}{{ toYaml . | nindent 4 }}{{ end }}
{{- end }}
{{- end }}
