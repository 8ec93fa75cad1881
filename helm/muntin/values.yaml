# Muntin's configuration, written exactly like `args` in a Serve config. docs/configuration.md lists every key.
args:
  wait_for_pinned: true  # KubeRay sends traffic to a cluster only once its pinned models can generate.
  # More than one gateway run on a pod each, and clients then call the Service NAME-serve-svc instead of NAME-head-svc.
  # gateways: 2
  # The web pages that may call the API. By default, every origin may if API keys are set, and otherwise none may.
  # allowed_origins: [https://chat.example.com]
  # The most that packed weights may take of the node's disk, in each pod, or "off". They make loads after the first fast.
  # weight_cache: 64GiB
  # KV caches that have no num_tokens grow and shrink with demand, unless this is false.
  # elastic_cache: true
  # The path of a file of named keys that you mount yourself. It is simpler to use keysFile, below, which sets this.
  # keys_file: /mnt/keys/keys.yaml
  models:
    - model: HuggingFaceTB/SmolLM2-135M-Instruct
      pinned: true
      # max_replicas: 3  # Replicas are added up to this while requests queue. With autoscaling, so are workers for them.
      # kv_cache_dtype: fp8  # Nearly twice the tokens then fit in the KV cache.
      # speculative_config: {method: ngram}  # The default. It may also be "off", or name a draft model or an MTP drafter.
      # moe_cache_size: 4096  # A MoE model's expert slots on each device. If some have none, all take the pod's memory too.
      # hisparse_config: {device_buffer_size: 4096}  # Or "on". DeepSeek-V4's compressed entries then lie in the pod's memory.
      # tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct  # For a GGUF file whose own tokenizer cannot be used.
      # adapters:  # LoRA adapters. Clients send an adapter's name as the model.
      #   - {name: support, model: /models/support-lora}
    - model: EleutherAI/gpt-neo-125m
      # idle_timeout: 900  # The seconds without a request after which an unpinned model is unloaded.
    # An embedder or a reranker is listed like any other model.
    # - model: sentence-transformers/all-MiniLM-L6-v2
    #   task: embed  # By default, the checkpoint says.

# No image is published: build deploy/Dockerfile and push it where your nodes can pull it.
image:
  repository: muntin
  tag: ""  # The default is the chart's appVersion.
  pullPolicy: IfNotPresent
  pullSecrets: []  # The names of the Secrets that hold the registry's credentials.
  rayVersion: 2.61.0  # The version of Ray in the image.

# The name of the RayService, which is also the prefix of every other object's name. The default is RELEASE-muntin.
fullnameOverride: ""

# The head runs the controller, the models' Serve deployments and, if there is only one, the gateway. It holds no weights.
# It accepts the same keys as a worker group, except enabled, replicas, maxReplicas and gpus.
head:
  cpus: 2
  memory: 8Gi

# The worker groups, by name. You can add your own. A group may also have these keys:
#   imageTag, sharedMemory, annotations, nodeSelector, tolerations, affinity, priorityClassName, runtimeClassName
workers:
  cpu:
    enabled: true
    replicas: 1  # With autoscaling, this is the minimum.
    maxReplicas: 4  # This is used only with autoscaling.
    cpus: 4
    memory: 8Gi
  gpu:
    enabled: false
    replicas: 1
    maxReplicas: 4
    gpus: 1  # The GPUs of each pod. A model's tensor_parallel_size must fit in one pod.
    cpus: 4
    memory: 32Gi
    sharedMemory: 4Gi
    tolerations:
      - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

# The autoscaler adds workers while a pinned model has no room, or while requests queue for a replica that has none. A GPU
# group may have `replicas: 0`, and a request for any model that needs a GPU then brings the first one.
autoscaling:
  enabled: false
  idleTimeoutSeconds: 600

upgrade:
  # The strategy decides what happens when you change the pods.
  #   NewCluster: a second cluster starts beside the first, and takes over when it is ready.
  #   None: nothing happens until you delete the RayCluster. Use this if you have no spare GPUs.
  strategy: NewCluster
  drainSeconds: 900  # The old cluster stays this long, so that its streams can finish.

secrets:
  apiKeys: []  # Without these or keysFile, anyone who can reach the Service may generate.
  adminKey: ""  # By default, a key is generated at install and is kept across upgrades.
  hubToken: ""
  # Instead of the three values above, you can name a Secret. It must have MUNTIN_ADMIN_KEY, and may have
  # MUNTIN_API_KEYS and HF_TOKEN.
  existingSecret: ""

# Named API keys, which docs/keys.md describes. They change without a new cluster, within about a minute.
keysFile:
  enabled: false
  # An empty list admits nobody.
  #   - {name: alice, key: sk-..., models: [chat], max_requests: 8}
  keys: []
  existingSecret: ""  # Instead of `keys`, you can name a Secret that has the file as keys.yaml.

# The model cache holds downloads and compiled kernels. By default, each pod has its own, which is lost when it ends.
modelCache:
  existingClaim: ""  # Every pod mounts this claim, so on several nodes it must be ReadWriteMany.
  create: false  # If true, the chart creates such a claim.
  size: 100Gi
  storageClassName: ""
  accessMode: ReadWriteMany

# GCS fault tolerance keeps Ray's own state in a Redis that you run.
gcsFaultTolerance:
  enabled: false
  redisAddress: ""  # host:port
  passwordSecret: ""  # The name of a Secret that has the key `password`.

# The policy opens Ray's ports only to this release's pods. It also opens Ray's dashboard to KubeRay.
networkPolicy:
  enabled: true
  # The NetworkPolicy peers that may reach port 8000, including Prometheus and the ingress. If empty, everyone may.
  clients: []
  operator:  # The peers that identify the KubeRay operator.
    - namespaceSelector: {}
      podSelector:
        matchLabels: {app.kubernetes.io/component: kuberay-operator}

# A node drain may evict only one pod of a worker group at a time.
disruptionBudget:
  enabled: true
  # Losing the head ends every request. If this is true, a drain of the head's node waits until you move the head.
  protectHead: true

ingress:
  enabled: false
  host: ""
  className: ""
  tlsSecret: ""
  annotations: {}
  # Add /dashboard to publish the dashboard. Before you add /metrics, note that it asks for no key.
  paths: [/v1, /v2/rerank, /rerank, /tokenize, /detokenize, /openapi.json]
  allowAnonymous: false  # If true, the ingress may be enabled without API keys.

podMonitor:
  enabled: false
  interval: 15s
  labels: {}

# These apply to every Ray container.
env: []
volumes: []
volumeMounts: []
serviceAccountName: ""

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 1000
  runAsGroup: 1000
  fsGroup: 1000
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}

securityContext:
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
