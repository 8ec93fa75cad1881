{{- if .Values.networkPolicy.enabled -}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "muntin.name" . }}
  labels:
    {{- include "muntin.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels:
      {{- include "muntin.podLabels" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    {{- /* Ray and Muntin's own connections use ports that are chosen at start. */}}
    - from:
        - podSelector:
            matchLabels:
              {{- include "muntin.podLabels" . | nindent 14 }}
    {{- /* KubeRay submits the application through Ray's dashboard, and checks the head's gateway. */}}
    - ports: [{port: 8265}, {port: 8000}]
      from:
        {{- toYaml .Values.networkPolicy.operator | nindent 8 }}
    - ports: [{port: 8000}]
      {{- with .Values.networkPolicy.clients }}
      from:
        {{- toYaml . | nindent 8 }}
        - podSelector:
            matchLabels:
              app.kubernetes.io/instance: {{ quote $.Release.Name }}
              app.kubernetes.io/component: test
      {{- end }}
{{- end }}
