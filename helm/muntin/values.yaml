# The application's `args`, exactly as in a Serve config. docs/configuration.md lists every key.
args:
  wait_for_pinned: true  # KubeRay gives a cluster traffic only once its pinned models can generate
  # allowed_origins: [https://chat.example.com]  # pages that may call; by default any with API keys, none without
  models:
    - model: HuggingFaceTB/SmolLM2-135M-Instruct
      pinned: true
    - model: EleutherAI/gpt-neo-125m

# No image is published: build deploy/Dockerfile and push it where your nodes can pull it.
image:
  repository: muntin
  tag: ""  # default: the chart's appVersion
  pullPolicy: IfNotPresent
  pullSecrets: []  # names of Secrets
  rayVersion: 2.61.0  # the Ray in the image

# The name of the RayService, and the prefix of all else. Default: RELEASE-muntin.
fullnameOverride: ""

# The head runs the gateway, the controller and one process for each model in use. It offers no device.
# It takes the keys of a worker group too, except enabled, replicas, maxReplicas and gpus.
head:
  cpus: 2
  memory: 8Gi

# Worker groups, by name; add your own. A group may also have:
#   imageTag, sharedMemory, annotations, nodeSelector, tolerations, affinity, priorityClassName, runtimeClassName
workers:
  cpu:
    enabled: true
    replicas: 1  # with autoscaling, the fewest
    maxReplicas: 4  # read only with autoscaling
    cpus: 4
    memory: 8Gi
  gpu:
    enabled: false
    replicas: 1
    maxReplicas: 4
    gpus: 1  # for each pod; a model's tensor_parallel_size must fit in one pod
    cpus: 4
    memory: 32Gi
    sharedMemory: 4Gi
    tolerations:
      - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

# Adds workers while a pinned model has no room.
autoscaling:
  enabled: false
  idleTimeoutSeconds: 600

upgrade:
  # What a change to the pods does.
  #   NewCluster: a second cluster starts beside the first, and takes over when it is ready.
  #   None: nothing, until you delete the RayCluster. For clusters without spare GPUs.
  strategy: NewCluster
  drainSeconds: 900  # how long the old cluster stays, so that its streams finish

secrets:
  apiKeys: []  # none: whoever reaches the Service may generate
  adminKey: ""  # default: generated at install, and kept across upgrades
  hubToken: ""
  # Instead of the three above: a Secret with MUNTIN_ADMIN_KEY and, if wanted, MUNTIN_API_KEYS and HF_TOKEN.
  existingSecret: ""

# Downloads and compiled kernels. By default each pod has its own, and loses it when it ends.
modelCache:
  existingClaim: ""  # every pod mounts it, so on several nodes it must be ReadWriteMany
  create: false  # make such a claim
  size: 100Gi
  storageClassName: ""
  accessMode: ReadWriteMany

# Keeps Ray's own state in a Redis that you run.
gcsFaultTolerance:
  enabled: false
  redisAddress: ""  # host:port
  passwordSecret: ""  # a Secret with the key `password`

# Ray's ports are open only among this release's pods, and Ray's dashboard also to KubeRay.
networkPolicy:
  enabled: true
  clients: []  # NetworkPolicy peers that may reach port 8000, Prometheus and the ingress included; none: everyone
  operator:  # peers that are the KubeRay operator
    - namespaceSelector: {}
      podSelector:
        matchLabels: {app.kubernetes.io/component: kuberay-operator}

# A node drain may take one worker of a group at a time.
disruptionBudget:
  enabled: true
  protectHead: true  # and not the head, whose loss ends every request; a drain of its node then waits for you

ingress:
  enabled: false
  host: ""
  className: ""
  tlsSecret: ""
  annotations: {}
  # Add /dashboard to publish the page; /metrics asks for no key.
  paths: [/v1, /tokenize, /detokenize, /openapi.json]
  allowAnonymous: false  # publish without API keys

podMonitor:
  enabled: false
  interval: 15s
  labels: {}

# For every Ray container.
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
