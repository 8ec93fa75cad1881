{{- if and (.Values.keysFile).enabled (not .Values.keysFile.existingSecret) -}}
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "muntin.keysSecret" . }}
  labels:
    {{- include "muntin.labels" . | nindent 4 }}
data:
  keys.yaml: {{ .Values.keysFile.keys | default list | toYaml | b64enc | quote }}
{{- end }}
