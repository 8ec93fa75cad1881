# This configuration serves the three models of a retrieval pipeline, which docs/guides/retrieval.md builds.
# Run it with `muntin serve deploy/retrieval.yaml`. Each checkpoint says by itself what it is for.
proxy_location: Disabled  # The gateway listens on the port itself, which is faster than going through Serve's proxy.
http_options:
  host: 127.0.0.1
  port: 8000

applications:
  - name: muntin
    import_path: cluster.app:build
    args:
      models:
        - name: embed
          model: sentence-transformers/all-MiniLM-L6-v2
          pinned: true
        - name: rerank
          model: cross-encoder/ms-marco-MiniLM-L6-v2
          pinned: true
        - name: chat
          model: HuggingFaceTB/SmolLM2-135M-Instruct
          pinned: true
          num_tokens: 8192  # One full context. By default its KV cache takes far more.
