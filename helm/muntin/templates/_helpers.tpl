{{- define "muntin.name" -}}
{{- .Values.fullnameOverride | default (contains "muntin" .Release.Name | ternary .Release.Name (printf "%s-muntin" .Release.Name)) -}}
{{- end }}

{{/*
The name of the Service that clients call. KubeRay has two, and points both at the cluster in use. One selects the head,
where a lone gateway runs. The other selects every ready worker, and the head while it has a gateway.
*/}}
{{- define "muntin.service" -}}
{{ include "muntin.name" . }}-{{ (include "muntin.gateways" . | fromYaml).onWorkers | empty | ternary "head" "serve" }}-svc
{{- end }}

{{/*
Where the gateways run, one to a pod, as YAML. Several gateways leave out the head if there are enough workers.
  onHead      whether the head has one
  onWorkers   how many the workers have
  everywhere  whether every pod that the cluster can ever have has one
*/}}
{{- define "muntin.gateways" -}}
{{- $count := .Values.args.gateways | default 1 | int }}
{{- $fewestWorkers := 0 }}
{{- $mostWorkers := 0 }}
{{- range include "muntin.workers" . | fromYaml }}
  {{- $fewestWorkers = add $fewestWorkers .replicas }}
  {{- $mostWorkers = add $mostWorkers .maxReplicas }}
{{- end }}
{{- if gt $count (add1 $fewestWorkers) }}
  {{- fail (printf "args.gateways is %d, but a pod runs only one, and the head and the workers' replicas make %d" $count (add1 $fewestWorkers)) }}
{{- end }}
{{- $onHead := or (eq $count 1) (gt $count $fewestWorkers) -}}
onHead: {{ $onHead }}
onWorkers: {{ sub $count ($onHead | ternary 1 0) }}
everywhere: {{ gt $count $mostWorkers }}
{{- end }}

{{/*
The Ray resource that one of several gateways needs, as a start parameter. Only pods that get the keys offer it. The
head, where a lone gateway runs, always gets them. So no gateway starts without them, even on pods older than `args`.
*/}}
{{- define "muntin.gatewayResource" -}}
resources: '"{\"muntin-gateway\": 1}"'
{{- end }}

{{- define "muntin.secret" -}}
{{ .Values.secrets.existingSecret | default (printf "%s-keys" (include "muntin.name" .)) }}
{{- end }}

{{- define "muntin.keysSecret" -}}
{{ .Values.keysFile.existingSecret | default (printf "%s-keys-file" (include "muntin.name" .)) }}
{{- end }}

{{- define "muntin.keysPath" -}}
/etc/muntin/keys/keys.yaml
{{- end }}

{{/* The volume of the keys file. With `items`, a pod does not start if the Secret lacks that file. */}}
{{- define "muntin.keysVolume" -}}
- name: keys-file
  secret:
    secretName: {{ include "muntin.keysSecret" . | quote }}
    items: [{key: keys.yaml, path: keys.yaml}]
{{- end }}

{{/* The whole folder is mounted, because the kubelet never updates a subPath. */}}
{{- define "muntin.keysMount" -}}
- {name: keys-file, mountPath: {{ include "muntin.keysPath" . | dir }}, readOnly: true}
{{- end }}

{{/* "true" if callers need a key from a file, whether the chart mounts it or the user does. Otherwise empty. */}}
{{- define "muntin.hasKeysFile" -}}
{{ if or (.Values.keysFile).enabled .Values.args.keys_file }}true{{ end }}
{{- end }}

{{- define "muntin.labels" -}}
app.kubernetes.io/name: muntin
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ printf "%s-%s" .Chart.Name .Chart.Version | replace "+" "_" }}
{{- end }}

{{/*
The labels of the Ray pods. They omit the version, because any change to a pod replaces the cluster, and
app.kubernetes.io/name, because KubeRay sets it.
*/}}
{{- define "muntin.podLabels" -}}
app.kubernetes.io/part-of: muntin
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* The image of the head or of a worker group. Takes (list $ GROUP). */}}
{{- define "muntin.image" -}}
{{- $ := first . }}
{{- printf "%s:%s" $.Values.image.repository ((last .).imageTag | default $.Values.image.tag | default $.Chart.AppVersion) | quote }}
{{- end }}

{{/* The enabled worker groups by name, as YAML, each with `replicas`, `maxReplicas` and `gpus`. */}}
{{- define "muntin.workers" -}}
{{- $groups := dict }}
{{- range $name, $group := .Values.workers }}
  {{- if dig "enabled" true $group }}
    {{- $replicas := dig "replicas" 1 $group | int }}
    {{- $most := $.Values.autoscaling.enabled | ternary (dig "maxReplicas" $replicas $group | int) $replicas }}
    {{- $counts := dict "replicas" $replicas "maxReplicas" $most "gpus" (dig "gpus" 0 $group | int) }}
    {{- $_ := set $groups $name (mustMergeOverwrite (omit $group "replicas" "maxReplicas" "gpus") $counts) }}
  {{- end }}
{{- end }}
{{- toYaml $groups }}
{{- end }}

{{/* The most GPUs that one pod can have. */}}
{{- define "muntin.widestPod" -}}
{{- $widest := 0 }}
{{- range include "muntin.workers" . | fromYaml }}
  {{- if .maxReplicas }}{{ $widest = max $widest .gpus }}{{ end }}
{{- end }}
{{- $widest }}
{{- end }}

{{/*
The Serve config. If any worker group can have GPUs, `device: auto` becomes `gpu` here. Otherwise Muntin would place
models on a CPU worker that happened to join first, and would never learn of a GPU group that scales from zero.
*/}}
{{- define "muntin.serveConfig" -}}
{{- $args := deepCopy .Values.args }}
{{- if (.Values.keysFile).enabled }}{{ $_ := set $args "keys_file" (include "muntin.keysPath" .) }}{{ end }}
{{- if include "muntin.widestPod" . | int }}
  {{- range $args.models }}
    {{- if eq (.device | default "auto") "auto" }}{{ $_ := set . "device" "gpu" }}{{ end }}
  {{- end }}
{{- end -}}
proxy_location: Disabled
http_options:
  host: 0.0.0.0
  port: 8000
applications:
  - name: muntin
    import_path: cluster.app:build
    args:
      {{- toYaml $args | nindent 6 }}
    {{- if (include "muntin.gateways" . | fromYaml).onWorkers }}
    deployments:
      - name: gateway
        ray_actor_options: {num_cpus: 0, resources: {muntin-gateway: 1}}
    {{- end }}
{{- end }}

{{/* An environment variable that is read from the Secret. Takes (list $ KEY OPTIONAL). */}}
{{- define "muntin.secretVariable" -}}
- name: {{ index . 1 }}
  valueFrom:
    secretKeyRef: {name: {{ include "muntin.secret" (first .) | quote }}, key: {{ index . 1 }}, optional: {{ last . }}}
{{- end }}

{{/* The security and scheduling settings of every pod, including the test pod. Takes (list $ GROUP). */}}
{{- define "muntin.podPolicy" -}}
{{- $ := first . -}}
securityContext: {{ toJson $.Values.podSecurityContext }}
{{- with $.Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- with pick (last .) "nodeSelector" "tolerations" "affinity" "priorityClassName" "runtimeClassName" }}
{{ toYaml . }}
{{- end }}
{{- end }}
