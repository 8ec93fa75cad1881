# This configuration is for a Ray cluster of several CPU nodes, each with the same version of Muntin.
# docs/deployment.md shows how to start the cluster.
# Then submit this file on the head with `serve deploy deploy/multi-node.yaml`.
proxy_location: Disabled  # The gateway listens on the port itself. There is one, on the head, unless `gateways` is set.
http_options:
  host: 0.0.0.0  # Other machines can reach this, so set MUNTIN_API_KEYS and MUNTIN_ADMIN_KEY on the head.
  port: 8000

applications:
  - name: muntin
    import_path: cluster.app:build
    args:
      cpu_devices: 2  # Each node is divided into two CPU devices.
      cpu_device_memory: 4GiB
      models:
        - name: chat
          model: HuggingFaceTB/SmolLM2-135M-Instruct
          pinned: true
          replicas: 2  # These go on different nodes. If one is lost, the other continues its streams.
        - model: EleutherAI/gpt-neo-125m
          tensor_parallel_size: 2  # This takes both devices of one node.
        - model: distilbert/distilgpt2
