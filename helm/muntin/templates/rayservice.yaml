{{- include "muntin.checks" . }}
{{- $gateways := include "muntin.gateways" . | fromYaml }}
{{- /* Little passes through Ray's object store, which would otherwise take 30% of a pod's memory. */}}
{{- $storeBytes := "200000000" -}}
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: {{ include "muntin.name" . }}
  labels:
    {{- include "muntin.labels" . | nindent 4 }}
spec:
  serveConfigV2: |
    {{- include "muntin.serveConfig" . | nindent 4 }}
  upgradeStrategy:
    type: {{ .Values.upgrade.strategy }}
  rayClusterDeletionDelaySeconds: {{ int .Values.upgrade.drainSeconds }}
  {{- if not $gateways.onWorkers }}
  {{- /* KubeRay always creates this Service. It selects workers that have no gateway, so it is renamed to keep clients off it. */}}
  serveService:
    metadata:
      name: {{ include "muntin.name" . }}-unused
  {{- end }}
  rayClusterConfig:
    rayVersion: {{ quote .Values.image.rayVersion }}
    authOptions:
      mode: token
    {{- if .Values.autoscaling.enabled }}
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: {{ int .Values.autoscaling.idleTimeoutSeconds }}
      imagePullPolicy: {{ .Values.image.pullPolicy }}
      securityContext: {{ toJson .Values.securityContext }}
    {{- end }}
    {{- if .Values.gcsFaultTolerance.enabled }}
    gcsFaultToleranceOptions:
      redisAddress: {{ quote .Values.gcsFaultTolerance.redisAddress }}
      {{- with .Values.gcsFaultTolerance.passwordSecret }}
      redisPassword:
        valueFrom:
          secretKeyRef: {name: {{ quote . }}, key: password}
      {{- end }}
    {{- end }}
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"
        num-gpus: "0"
        object-store-memory: {{ quote $storeBytes }}
        disable-usage-stats: "true"
        {{- if $gateways.onHead }}
        {{- include "muntin.gatewayResource" . | nindent 8 }}
        {{- end }}
      template:
        {{- include "muntin.pod" (list . .Values.head true) | nindent 8 }}
    workerGroupSpecs:
      {{- range $name, $group := include "muntin.workers" . | fromYaml }}
      - groupName: {{ quote $name }}
        replicas: {{ int $group.replicas }}
        minReplicas: {{ int $group.replicas }}
        maxReplicas: {{ int $group.maxReplicas }}
        rayStartParams:
          num-cpus: {{ int $group.cpus | quote }}
          num-gpus: {{ int $group.gpus | quote }}
          object-store-memory: {{ quote $storeBytes }}
          {{- if $gateways.onWorkers }}
          {{- include "muntin.gatewayResource" $ | nindent 10 }}
          {{- end }}
        template:
          {{- include "muntin.pod" (list $ $group false) | nindent 10 }}
      {{- end }}
