{{- /* For pods that KubeRay owns, Kubernetes supports only an integer minAvailable. */}}
{{- if .Values.disruptionBudget.enabled }}
{{- $budgets := list }}
{{- if .Values.disruptionBudget.protectHead }}
  {{- $budgets = append $budgets (dict "name" "head" "keep" 1 "labels" (dict "ray.io/node-type" "head")) }}
{{- end }}
{{- $gateways := include "muntin.gateways" . | fromYaml }}
{{- if or $gateways.everywhere (not $gateways.onWorkers) }}
  {{- range $name, $group := include "muntin.workers" . | fromYaml }}
    {{- if gt (int $group.replicas) 1 }}
      {{- $budgets = append $budgets (dict "name" (printf "workers-%s" $name) "keep" (sub $group.replicas 1) "labels" (dict "ray.io/group" $name)) }}
    {{- end }}
  {{- end }}
{{- else if gt (int $gateways.onWorkers) 1 }}
  {{- /* A budget counts ready pods, and a worker without a gateway is not ready. A group's budget could then never be met. */}}
  {{- $budgets = append $budgets (dict "name" "gateways" "keep" (sub $gateways.onWorkers 1) "labels" (dict "ray.io/node-type" "worker")) }}
{{- end }}
{{- range $budgets }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "muntin.name" $ }}-{{ .name }}
  labels:
    {{- include "muntin.labels" $ | nindent 4 }}
spec:
  minAvailable: {{ .keep }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "muntin.podLabels" $ | nindent 6 }}
      {{- toYaml .labels | nindent 6 }}
{{- end }}
{{- end }}
