# This configuration serves two small models on this machine's GPUs, or on its CPU if it has none.
# Run it with `make serve`, or with `serve run deploy/serve.yaml`. docs/configuration.md lists every key.
proxy_location: Disabled  # The gateway listens on the port itself, which is faster than going through Serve's proxy.
http_options:
  host: 127.0.0.1
  port: 8000

applications:
  - name: muntin
    import_path: cluster.app:build
    args:
      models:
        - model: HuggingFaceTB/SmolLM2-135M-Instruct
          pinned: true  # It is loaded at start and is never evicted.
        - model: EleutherAI/gpt-neo-125m  # It is loaded on first use. Half of its layers use a sliding window.
