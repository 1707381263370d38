{{- range $store, $its := .Files.Get "files/stores.yaml" | fromYaml }}
{{- $values := get $.Values.trial $store }}
{{- $this := list $ $store }}
{{- if $values.enabled }}
---
apiVersion: v1
kind: Service
metadata: {{- include "runyard.metadata" $this | nindent 2 }}
spec:
  selector: {{- include "runyard.selector" $this | nindent 4 }}
  ports: [{name: {{ $store }}, port: {{ $its.port }}}]
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {{- include "runyard.metadata" $this | nindent 2 }}
spec:
  serviceName: {{ include "runyard.name" $ }}-{{ $store }}
  selector:
    matchLabels: {{- include "runyard.selector" $this | nindent 6 }}
  template:
    metadata:
      labels: {{- include "runyard.selector" $this | nindent 8 }}
    spec:
      {{- include "runyard.restrictedPod" $its.user | nindent 6 }}
      containers:
        - name: {{ $store }}
          image: {{ quote $values.image }}
          {{- with $its.args }}
          args: {{ toJson . }}
          {{- end }}
          env:
            {{- range $key, $value := $its.env }}
            - {name: {{ $key }}, value: {{ quote $value }}}
            {{- end }}
            {{- range $key, $secret := $its.secrets }}
            - name: {{ $key }}
              valueFrom: {secretKeyRef: {{ include "runyard.secretRef" (list $ $secret) }}}
            {{- end }}
          ports: [{name: {{ $store }}, containerPort: {{ $its.port }}}]
          readinessProbe:
            tcpSocket: {port: {{ $store }}}
            periodSeconds: 3
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {memory: 2Gi}
          {{- include "runyard.restrictedContainer" . | nindent 10 }}
          volumeMounts:
            {{- with $its.data }}
            - {name: data, mountPath: {{ . }}}
            {{- end }}
            {{- range $index, $path := $its.scratch }}
            - {name: scratch-{{ $index }}, mountPath: {{ $path }}}
            {{- end }}
      volumes:
        {{- range $index, $_ := $its.scratch }}
        - {name: scratch-{{ $index }}, emptyDir: {}}
        {{- end }}
  {{- if $its.data }}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: {{ $values.storage }}}
  {{- end }}
{{- if $.Values.networkPolicy.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "runyard.metadata" $this | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "runyard.selector" $this | nindent 6 }}
  policyTypes: [Ingress, Egress]
  ingress:
    - ports: [{protocol: TCP, port: {{ $its.port }}}]
      from:
        {{- range $its.clients }}{{ include "runyard.peer" (list $ .) | nindent 8 }}{{ end }}
{{- end }}
{{- end }}
{{- end }}
