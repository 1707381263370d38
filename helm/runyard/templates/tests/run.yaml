{{- $tls := .Values.tls -}}
apiVersion: v1
kind: Pod
metadata:
  {{- $client := dict "labels" (dict (printf "%s-client" .Release.Name) "true") }}
  {{- merge (include "runyard.metadata" (list . "test") | fromYaml) $client | toYaml | nindent 2 }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  {{- include "runyard.pod" (list . .Values.defaults) | nindent 2 }}
  restartPolicy: Never
  containers:
    - name: run
      {{- include "runyard.container" (list . .Values.defaults) | nindent 6 }}
      command: [runyard, run, --no-tools, Say hello in five words.]
      env:
        - {name: RUNYARD_SERVER, value: "{{ include "runyard.name" . }}-orchestrator:50051"}
        - name: RUNYARD_API_KEY
          valueFrom: {secretKeyRef: {{ include "runyard.secretRef" (list . "ADMIN_KEY") }}}
        {{- if $tls.secretName }}
        - {name: RUNYARD_TLS__CA_FILE, value: /tls/ca.crt}
        - {name: RUNYARD_TLS__CERT_FILE, value: /tls/tls.crt}
        - {name: RUNYARD_TLS__KEY_FILE, value: /tls/tls.key}
      volumeMounts: [{name: tls, mountPath: /tls, readOnly: true}]
  volumes: [{name: tls, secret: {secretName: {{ quote $tls.secretName }}}}]
        {{- else }}
        - {name: RUNYARD_TLS__ALLOW_PLAINTEXT, value: "true"}
        {{- end }}
