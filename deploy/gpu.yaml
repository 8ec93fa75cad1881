# This configuration is for one node with four GPUs.
# A pinned model holds two of them, and the others take turns on the rest.
# Run it with `muntin serve deploy/gpu.yaml`. Muntin has not been run on a GPU, so neither has this file.
proxy_location: Disabled  # The gateway listens on the port itself, which is faster than going through Serve's proxy.
http_options:
  host: 127.0.0.1
  port: 8000

applications:
  - name: muntin
    import_path: cluster.app:build
    args:
      load_timeout: 1800  # Large models take longer to load.
      models:
        - name: chat
          model: meta-llama/Llama-3.1-8B-Instruct  # This model is gated, so set HF_TOKEN.
          device: gpu
          pinned: true
          tensor_parallel_size: 2
          max_model_len: 32768
        - name: small
          model: HuggingFaceTB/SmolLM2-1.7B-Instruct
          device: gpu
          memory_ratio: 0.45  # This leaves room for another model on the same GPU.
        - name: gemma
          model: google/gemma-3-1b-it  # This one is gated too. Most of its layers use a sliding window.
          device: gpu
          memory_ratio: 0.45
