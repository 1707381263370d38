{{- if .Values.migration.enabled }}
{{- /* A trial's database does not exist before the install. Its services migrate it as they start. */}}
{{- $hooks := ternary "pre-upgrade" "pre-install,pre-upgrade" .Values.trial.postgresql.enabled }}
{{- $source := include "runyard.secretRef" (list . "DATABASE_URL") }}
{{- with .Values.secrets.values.DATABASE_URL }}
{{- $source = dict "name" (printf "%s-migrate" (include "runyard.name" $)) "key" "DATABASE_URL" | toJson }}
# Hooks run before the release's own Secret is written.
apiVersion: v1
kind: Secret
metadata:
  {{- include "runyard.metadata" (list $ "migrate") | nindent 2 }}
  annotations:
    helm.sh/hook: {{ $hooks }}
    helm.sh/hook-weight: "-1"
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
data:
  DATABASE_URL: {{ b64enc . | quote }}
{{- end }}
---
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "runyard.metadata" (list . "migrate") | nindent 2 }}
  annotations:
    helm.sh/hook: {{ $hooks }}
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  backoffLimit: 2
  template:
    metadata:
      labels: {{- include "runyard.selector" (list . "migrate") | nindent 8 }}
    spec:
      {{- include "runyard.pod" (list . .Values.defaults) | nindent 6 }}
      restartPolicy: Never
      containers:
        - name: migrate
          {{- include "runyard.container" (list . .Values.defaults) | nindent 10 }}
          command: [runyard, migrate]
          env:
            - name: RUNYARD_DATABASE_URL
              valueFrom: {secretKeyRef: {{ $source }}}
          volumeMounts:
            - {name: data, mountPath: /data}
            {{- with .Values.defaults.volumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
      volumes:
        - {name: data, emptyDir: {}}
        {{- with .Values.defaults.volumes }}{{ toYaml . | nindent 8 }}{{ end }}
{{- end }}
