{{/* Fail on mistakes that involve several keys, for which values.schema.json cannot give a clear message. */}}
{{- define "muntin.checks" -}}
{{- $name := include "muntin.name" . }}
{{- if not (regexMatch "^[a-z]([-a-z0-9]{0,45}[a-z0-9])?$" $name) }}
  {{- fail (printf "KubeRay needs a name of at most 47 letters, digits and dashes that starts with a letter, not %q; set fullnameOverride" $name) }}
{{- end }}

{{- $pods := 0 }}
{{- $cpuDevices := 0 }}
{{- range $name, $group := include "muntin.workers" . | fromYaml }}
  {{- if lt (int $group.maxReplicas) (int $group.replicas) }}
    {{- fail (printf "workers.%s.maxReplicas is below its replicas" $name) }}
  {{- end }}
  {{- $pods = add $pods $group.maxReplicas }}
  {{- if $group.maxReplicas }}
    {{- $cpuDevices = max $cpuDevices ($.Values.args.cpu_devices | default (empty $group.gpus | ternary 1 0)) }}
  {{- end }}
{{- end }}
{{- if not $pods }}
  {{- fail "workers: no enabled group can have a pod, and the head offers no device" }}
{{- end }}

{{- $gpus := include "muntin.widestPod" . | int }}
{{- $seen := dict }}
{{- range $index, $model := .Values.args.models }}
  {{- $where := printf "args.models[%d]" $index }}
  {{- $name := $model.name | default $model.model | trim }}
  {{- if hasKey $seen $name }}
    {{- fail (printf "%s: two models have the name %q; give each its own `name`" $where $name) }}
  {{- end }}
  {{- $_ := set $seen $name true }}
  {{- $speculation := $model.speculative_config }}
  {{- $method := toString $speculation }}
  {{- if kindIs "map" $speculation }}
    {{- $method = toString $speculation.method }}
    {{- if and (eq $method "draft_model") (not $speculation.model) }}
      {{- fail (printf "%s.speculative_config: method is draft_model, so it needs a model" $where) }}
    {{- end }}
    {{- if and (eq $method "ngram") $speculation.model }}
      {{- fail (printf "%s.speculative_config: method is ngram, which drafts without a model" $where) }}
    {{- end }}
    {{- if and $speculation.model_revision (not $speculation.model) }}
      {{- fail (printf "%s.speculative_config: model_revision is set, but there is no model" $where) }}
    {{- end }}
  {{- end }}
  {{- if has $model.task (list "embed" "rerank") }}
    {{- if and $speculation (not (has $method (list "off" "false"))) }}
      {{- fail (printf "%s: its task is %s, so it generates no tokens to draft; remove speculative_config" $where $model.task) }}
    {{- end }}
    {{- if $model.moe_cache_size }}
      {{- fail (printf "%s: its task is %s, so it has no expert slots; remove moe_cache_size" $where $model.task) }}
    {{- end }}
    {{- /* An empty map turns HiSparse on, although a template takes it for false. */}}
    {{- if or (kindIs "map" $model.hisparse_config) (has (toString $model.hisparse_config) (list "on" "true")) }}
      {{- fail (printf "%s: its task is %s, so it has no KV cache; remove hisparse_config" $where $model.task) }}
    {{- end }}
    {{- range list "num_tokens" "swa_num_tokens" "swa_full_tokens_ratio" "num_state_slots" "page_size" "host_cache" "kv_cache_dtype" }}
      {{- $value := get $model . }}
      {{- if and $value (not (has (toString $value) (list "off" "auto"))) }}
        {{- fail (printf "%s: its task is %s, so it has no KV cache; remove %s" $where $model.task .) }}
      {{- end }}
    {{- end }}
  {{- end }}
  {{- if and $model.swa_num_tokens $model.swa_full_tokens_ratio }}
    {{- fail (printf "%s: give swa_num_tokens or swa_full_tokens_ratio, not both" $where) }}
  {{- end }}
  {{- $running := $model.max_running_requests | default 1 | int }}
  {{- if and $model.num_state_slots (le (int $model.num_state_slots) $running) }}
    {{- fail (printf "%s.num_state_slots is %d; it must be above max_running_requests, which is %d" $where (int $model.num_state_slots) $running) }}
  {{- end }}
  {{- $replicas := $model.replicas | default 1 | int }}
  {{- if and $model.max_replicas (lt (int $model.max_replicas) $replicas) }}
    {{- fail (printf "%s.max_replicas is %d; it must be at least replicas, which is %d" $where (int $model.max_replicas) $replicas) }}
  {{- end }}
  {{- $device := $model.device | default "auto" }}
  {{- $tpSize := $model.tensor_parallel_size | default 1 | int }}
  {{- if or (eq $device "gpu") (and (eq $device "auto") $gpus) }}
    {{- if not $gpus }}
      {{- fail (printf "%s.device is gpu, but no enabled group under workers has gpus" $where) }}
    {{- else if gt $tpSize $gpus }}
      {{- fail (printf "%s.tensor_parallel_size is %d, but no group under workers has more than %d gpus in a pod" $where $tpSize $gpus) }}
    {{- end }}
  {{- else if not $cpuDevices }}
    {{- fail (printf "%s.device is cpu, but every worker has GPUs; enable workers.cpu or set args.cpu_devices" $where) }}
  {{- else if gt $tpSize (int $cpuDevices) }}
    {{- fail (printf "%s.tensor_parallel_size is %d, but args.cpu_devices gives a pod only %d" $where $tpSize $cpuDevices) }}
  {{- end }}
{{- end }}
{{- range $index, $model := .Values.args.models }}
  {{- range $adapterIndex, $adapter := $model.adapters }}
    {{- $name := $adapter.name | default $adapter.model | trim }}
    {{- if hasKey $seen $name }}
      {{- fail (printf "args.models[%d].adapters[%d]: a model or another adapter has the name %q; give each its own `name`" $index $adapterIndex $name) }}
    {{- end }}
    {{- $_ := set $seen $name true }}
  {{- end }}
{{- end }}

{{- with .Values.secrets }}
  {{- if and .existingSecret (or .apiKeys .adminKey .hubToken) }}
    {{- fail "secrets.existingSecret replaces apiKeys, adminKey and hubToken; give it or them, not both" }}
  {{- end }}
{{- end }}
{{- with .Values.keysFile }}
  {{- if and (or .keys .existingSecret) (not .enabled) }}
    {{- fail "keysFile has keys, which would be ignored; set keysFile.enabled, or remove them" }}
  {{- else if and .keys .existingSecret }}
    {{- fail "give keysFile.keys or keysFile.existingSecret, not both" }}
  {{- else if and .enabled $.Values.args.keys_file }}
    {{- fail "keysFile sets args.keys_file; give one of them, not both" }}
  {{- end }}
  {{- $owners := dict }}
  {{- range $index, $entry := .keys }}
    {{- $marks := list (printf "name %s" (trim $entry.name)) }}
    {{- range kindIs "string" $entry.key | ternary (list $entry.key) $entry.key }}
      {{- $marks = append $marks (sha256sum .) }}
    {{- end }}
    {{- range kindIs "string" $entry.key_sha256 | ternary (list $entry.key_sha256) $entry.key_sha256 }}
      {{- $marks = append $marks (lower .) }}
    {{- end }}
    {{- range uniq $marks }}
      {{- if hasKey $owners . }}
        {{- fail (printf "keysFile.keys[%d] has the same name or key as keysFile.keys[%d]" $index (get $owners .)) }}
      {{- end }}
      {{- $_ := set $owners . $index }}
    {{- end }}
  {{- end }}
{{- end }}
{{- if and .Values.modelCache.create .Values.modelCache.existingClaim }}
  {{- fail "give modelCache.create or modelCache.existingClaim, not both" }}
{{- end }}
{{- if and .Values.gcsFaultTolerance.enabled (not .Values.gcsFaultTolerance.redisAddress) }}
  {{- fail "gcsFaultTolerance.redisAddress is missing; it must be host:port" }}
{{- end }}
{{- if .Values.ingress.enabled }}
  {{- if not .Values.ingress.host }}
    {{- fail "ingress.host is missing" }}
  {{- else if not (or .Values.secrets.apiKeys .Values.secrets.existingSecret (include "muntin.hasKeysFile" .) .Values.ingress.allowAnonymous) }}
    {{- fail "the ingress would let anyone generate; set secrets.apiKeys, keysFile or ingress.allowAnonymous" }}
  {{- end }}
{{- end }}
{{- end }}
