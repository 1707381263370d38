{{- range $service, $_ := .Files.Get "files/services.yaml" | fromYaml }}
{{- $this := list $ $service }}
{{- $values := include "runyard.values" $this | fromYaml }}
{{- $config := include "runyard.config" $this }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{- include "runyard.metadata" $this | nindent 2 }}
data:
  runyard.yaml: | {{- $config | nindent 4 }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "runyard.metadata" $this | nindent 2 }}
spec:
  {{- if not $values.autoscaling.enabled }}
  replicas: {{ $values.replicas }}
  {{- end }}
  # Callers get time to find a new pod before the old one goes.
  minReadySeconds: 5
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {{- include "runyard.selector" $this | nindent 6 }}
  template:
    metadata:
      labels: {{- merge (include "runyard.servingLabels" $this | fromYaml) $values.podLabels | toYaml | nindent 8 }}
      annotations:
        checksum/config: {{ cat $config (include "runyard.secretValues" $this) | sha256sum | quote }}
        {{- with $values.podAnnotations }}{{ toYaml . | nindent 8 }}{{ end }}
    spec:
      {{- include "runyard.pod" (list $ $values) | nindent 6 }}
      terminationGracePeriodSeconds: {{ include "runyard.stopSeconds" $this }}
      topologySpreadConstraints:
        {{- range list "kubernetes.io/hostname" "topology.kubernetes.io/zone" }}
        - topologyKey: {{ . }}
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "runyard.selector" $this | nindent 14 }}
        {{- end }}
      containers:
        - name: {{ $service }}
          {{- include "runyard.container" (list $ $values) | nindent 10 }}
          command: [runyard, serve, {{ $service }}, --config, /config/runyard.yaml]
          env:
            {{- range $key, $value := mergeOverwrite (dict "HOME" "/data") $values.env }}
            - {name: {{ quote $key }}, value: {{ quote $value }}}
            {{- end }}
            {{- range include "runyard.secretNames" $this | fromYamlArray }}
            - name: {{ . }}
              valueFrom: {secretKeyRef: {{ include "runyard.secretRef" (list $ .) }}}
            {{- end }}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: http, containerPort: 8080}
          startupProbe:
            {{- include "runyard.probe" (list $ "/healthz") | nindent 12 }}
            periodSeconds: 2
            failureThreshold: 150
          readinessProbe:
            {{- include "runyard.probe" (list $ "/readyz") | nindent 12 }}
            periodSeconds: 5
            failureThreshold: 2
          livenessProbe:
            {{- include "runyard.probe" (list $ "/healthz") | nindent 12 }}
            periodSeconds: 15
            failureThreshold: 4
          lifecycle:
            # The pod leaves DNS and load balancers first. SIGTERM then hands its runs over.
            preStop:
              sleep: {seconds: 5}
          volumeMounts:
            - {name: config, mountPath: /config, readOnly: true}
            - {name: data, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
            {{- if $.Values.tls.secretName }}
            - {name: tls, mountPath: /tls, readOnly: true}
            {{- end }}
            {{- with $values.volumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
      volumes:
        - {name: config, configMap: {name: {{ include "runyard.name" $ }}-{{ $service }}}}
        - {name: data, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
        {{- with $.Values.tls.secretName }}
        - {name: tls, secret: {secretName: {{ quote . }}}}
        {{- end }}
        {{- with $values.volumes }}{{ toYaml . | nindent 8 }}{{ end }}
---
apiVersion: v1
kind: Service
metadata: {{- include "runyard.metadata" $this | nindent 2 }}
spec:
  selector: {{- include "runyard.servingLabels" $this | nindent 4 }}
  {{- if ne $service "gateway" }}
  # Headless, so that a gRPC client sees every pod and balances its calls.
  clusterIP: None
  {{- end }}
  ports:
    - {name: http, port: 8080, targetPort: http}
    {{- if ne $service "gateway" }}
    - {name: grpc, port: 50051, targetPort: grpc}
    {{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "runyard.metadata" $this | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "runyard.selector" $this | nindent 6 }}
{{- if $values.autoscaling.enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {{- include "runyard.metadata" $this | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ include "runyard.name" $ }}-{{ $service }}}
  minReplicas: {{ $values.replicas }}
  maxReplicas: {{ max $values.replicas $values.autoscaling.maxReplicas }}
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: {{ $values.autoscaling.cpuPercent }}}
  {{- with $values.autoscaling.queueAgeSeconds }}
    # Every pod reports the whole mesh's queue, so their average is its age.
    - type: Pods
      pods:
        metric: {name: runyard_queue_age_seconds}
        target: {type: AverageValue, averageValue: {{ quote . }}}
  # The age goes on growing while new pods start, and would ask for many more than it takes.
  behavior:
    scaleUp:
      policies: [{type: Percent, value: 100, periodSeconds: 60}]
  {{- end }}
{{- end }}
{{- end }}
