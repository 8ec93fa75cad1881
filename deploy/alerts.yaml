# Prometheus alert rules. The thresholds are starting points: fit them to your traffic.
groups:
  - name: muntin
    rules:
      - alert: MuntinUnreachable
        expr: absent(muntin_controller_up)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No gateway answers /metrics.
          description: Check the head node, and that Prometheus may reach the gateways' HTTP port.

      - alert: MuntinPinnedModelDown
        expr: muntin_replicas_ready == 0 and muntin_model_pinned == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The pinned model {{ $labels.model }} has no ready replica.
          description: /health gives the cause.

      - alert: MuntinRequestsFailing
        expr: >-
          sum without (outcome) (rate(muntin_requests_total{outcome="failed"}[5m]))
          / sum without (outcome) (rate(muntin_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests for {{ $labels.model }} fail."
          description: The events in /v1/cluster and the gateway's log give the causes.

      - alert: MuntinControllerDown
        expr: muntin_controller_up == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: The controller does not answer.
          description: Loaded models keep serving, but nothing is loaded, replaced or rebuilt.

      - alert: MuntinGatewaysMissing
        expr: muntin_gateways_ready < muntin_gateways_configured
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Only {{ $value }} of the gateways are ready.
          description: A node is missing, or a gateway cannot start. `serve status` gives the cause.

      - alert: MuntinKeysFileRefused
        expr: muntin_keys_file_refused == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: The keys file has been refused, so a key that it revokes still works.
          description: The last good keys stay in force. The gateway's log gives the cause.

      - alert: MuntinNodeAgentFenced
        expr: increase(muntin_agents_fenced_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: A node agent stopped answering, and its groups were placed again.
          description: The `silent` event in `muntin status` names the node. Check its load and its memory.

      - alert: MuntinModelFailed
        expr: muntin_model_state{state="failed"} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} cannot be loaded."
          description: Its error is in /v1/cluster.

      - alert: MuntinReplicasMissing
        expr: muntin_replicas_ready > 0 and muntin_replicas_ready < muntin_replicas_configured and muntin_model_pinned == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The pinned model {{ $labels.model }} has only {{ $value }} of its replicas.
          description: A node is missing, or no block has room.

      - alert: MuntinGroupsDying
        expr: increase(muntin_events_total{kind="lost"}[15m]) > 2.5
        labels: {severity: warning}
        annotations:
          summary: Groups of {{ $labels.model }} keep being lost.
          description: Look for workers that ran out of memory, and for nodes that left.

      - alert: MuntinModelThrashing
        expr: increase(muntin_events_total{kind="evicted"}[15m]) > 10
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} keeps being evicted."
          description: Models are taking turns on one block. Add devices, or lower memory_ratio so that they share.

      - alert: MuntinRequestsQueueing
        expr: sum without (replica) (muntin_requests_waiting) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Requests for {{ $labels.model }} have been queueing for 15 minutes.
          description: If most of a pool is locked, enlarge it; otherwise raise max_running_requests or max_replicas, or add nodes.

      - alert: MuntinFirstTokenSlow
        expr: histogram_quantile(0.95, rate(muntin_time_to_first_token_seconds_bucket[5m])) > 5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: One request in 20 for {{ $labels.model }} waits {{ $value | humanizeDuration }} for its first token.
          description: Compare its load, queue and prefill times, as docs/monitoring.md describes.

      - alert: MuntinRebuildRolledBack
        expr: increase(muntin_events_total{kind="rolled_back"}[15m]) > 0
        labels: {severity: info}
        annotations:
          summary: A rebuild of the cache of {{ $labels.model }} was rolled back.
          description: last_rebuild in /v1/cache/status gives the cause.

      - alert: MuntinPrefillLimited
        expr: >-
          muntin_prefill_limit_tokens{limit="effective"}
          < ignoring (limit) muntin_prefill_limit_tokens{limit="requested"}
        for: 1h
        labels: {severity: info}
        annotations:
          summary: The window pool of {{ $labels.model }} limits its prefill to {{ $value }} tokens a step.
          description: Rebuild with a larger window pool, or lower max_prefill_length.

      - alert: MuntinSnapshotsCrowdedOut
        expr: >-
          sum without (replica, state) (muntin_cache_pages{pool="state", state="locked"})
          / sum without (replica, state) (muntin_cache_pages{pool="state"}) > 0.8
        for: 15m
        labels: {severity: info}
        annotations:
          summary: Running requests lock {{ $value | humanizePercentage }} of the state pool of {{ $labels.model }}.
          description: Few slots are left for snapshots, so few prefixes are reused. Rebuild with more num_state_slots.
