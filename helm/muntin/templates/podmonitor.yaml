{{- if .Values.podMonitor.enabled -}}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "muntin.name" . }}
  labels:
    {{- merge (deepCopy .Values.podMonitor.labels) (include "muntin.labels" . | fromYaml) | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "muntin.podLabels" . | nindent 6 }}
      ray.io/node-type: head
  podMetricsEndpoints:
    - port: serve
      path: /metrics
      interval: {{ .Values.podMonitor.interval }}
      {{- if (include "muntin.gateways" . | fromYaml).onWorkers }}
      {{- /*
      Every gateway reports the whole cluster, so one is scraped, through the Service. The head pod only stands for it.
      An upgrade has two heads, which Prometheus takes for one target once their names are dropped.
      */}}
      relabelings:
        - {action: replace, targetLabel: __address__, replacement: "{{ include "muntin.service" . }}.{{ .Release.Namespace }}.svc:8000"}
        - {action: labeldrop, regex: pod}
      {{- end }}
{{- end }}
