apiVersion: v1
kind: Pod
metadata:
  name: {{ include "muntin.name" . }}-test
  labels:
    {{- include "muntin.labels" . | nindent 4 }}
    app.kubernetes.io/component: test
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  {{- include "muntin.podPolicy" (list . (pick .Values.head "nodeSelector" "tolerations")) | nindent 2 }}
  restartPolicy: Never
  automountServiceAccountToken: false
  {{- if (.Values.keysFile).enabled }}
  volumes:
    {{- include "muntin.keysVolume" . | nindent 4 }}
  {{- end }}
  containers:
    - name: check
      image: {{ include "muntin.image" (list . .Values.head) }}
      imagePullPolicy: {{ .Values.image.pullPolicy }}
      securityContext: {{ toJson .Values.securityContext }}
      resources:
        requests: {cpu: 100m, memory: 64Mi}
        limits: {cpu: 500m, memory: 128Mi}
      env:
        - {name: MUNTIN_URL, value: "http://{{ include "muntin.service" . }}:8000"}
        {{- include "muntin.secretVariable" (list . "MUNTIN_API_KEYS" true) | nindent 8 }}
        {{- if include "muntin.hasKeysFile" . }}
        - {name: KEYS_FILE, value: {{ .Values.args.keys_file | default (include "muntin.keysPath" .) | quote }}}
        {{- end }}
      {{- if (.Values.keysFile).enabled }}
      volumeMounts:
        {{- include "muntin.keysMount" . | nindent 8 }}
      {{- end }}
      command:
        - python
        - -c
        - |
          {{- .Files.Get "files/check.py" | nindent 10 }}
        {{- range .Values.args.models }}
        {{- if .pinned }}
        - {{ .name | default .model | trim | toJson }}
        {{- end }}
        {{- end }}
