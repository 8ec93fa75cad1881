"""vLLM's common flags, so that a command line that was written for it works, or is told what to change.

The flags with which SGLang and llama.cpp offload get advice too.
"""

ALIASES = {
    "--served-model-name": "name",
    "--revision": "model_revision",
    "-tp": "tensor_parallel_size",
    "--data-parallel-size": "replicas",
    "-dp": "replicas",
    "--max-num-seqs": "max_running_requests",
    "--max-num-batched-tokens": "max_prefill_length",
    "--block-size": "page_size",
    "--gpu-memory-utilization": "memory_ratio",
    "--api-server-count": "gateways",
    "-asc": "gateways",
    "--lora-modules": "adapters",
    "-sc": "speculative_config",
}
"""The key that each of these flags sets."""

ALWAYS_ON = (
    "--enable-prefix-caching",
    "--enable-chunked-prefill",
    "--enable-auto-tool-choice",
    "--enable-prompt-tokens-details",
    "--enable-lora",
    "--language-model-only",
)
"""These ask for what Muntin always does, so they are accepted."""

_EXPERT_SLOTS = (
    "Experts that do not fit stay in host memory by default, and --moe-cache-size sets how many the device holds"
)

_VLLM_ADVICE = {
    ("--trust-remote-code",): "Muntin never runs a model's own code, so leave it out",
    ("--quantization", "-q"): "the checkpoint says how it is quantised, so leave it out",
    ("--load-format",): "the files say whether they are safetensors or GGUF, so leave it out",
    ("--tool-call-parser", "--reasoning-parser"): "the parser is chosen from the chat template, so leave it out",
    ("--enforce-eager", "--compilation-config", "--attention-backend"): "Muntin chooses its kernels, so leave it out",
    ("--distributed-executor-backend",): "the workers are always Ray actors, so leave it out",
    ("--disable-log-requests", "--enable-log-requests", "--disable-log-stats", "--uvicorn-log-level"): (
        "the log has one line for each request, without its text, so leave it out"
    ),
    ("--no-enable-prefix-caching",): "prefix caching is always on, but a request may send a cache_salt of its own",
    ("--no-enable-chunked-prefill",): "chunked prefill is always on, and --max-prefill-length sets the chunk's size",
    ("--pipeline-parallel-size", "-pp"): "there is no pipeline parallelism; use --tensor-parallel-size",
    ("--enable-expert-parallel", "-ep"): "there is no expert parallelism; use --tensor-parallel-size",
    ("--kv-cache-memory-bytes", "--num-gpu-blocks-override"): "give the KV cache's size in tokens, with --num-tokens",
    ("--mamba-cache-mode", "--mamba-block-size"): (
        "Muntin chooses where to snapshot a recurrent state, so leave it out; --num-state-slots sizes their pool"
    ),
    ("--mamba-cache-dtype", "--mamba-ssm-cache-dtype"): "a recurrent state is always float32, so leave it out",
    ("--swap-space", "--kv-offloading-size"): "use --host-cache with a unit, as in --host-cache 4GiB",
    ("--cpu-offload-gb",): f"of the weights, only a MoE model's experts can be offloaded. {_EXPERT_SLOTS}",
    ("--chat-template",): "put a chat_template.jinja in the model's folder, or in the one that --tokenizer names",
    ("--seed", "--generation-config", "--override-generation-config"): "send sampling parameters with each request",
    ("--hf-overrides", "--rope-scaling"): "edit config.json in a copy of the model's folder",
    ("--download-dir",): "set HF_HOME",
    ("--hf-token",): "set HF_TOKEN",
    ("--max-lora-rank",): "an adapter may have any rank, so leave it out",
    ("--max-loras", "--max-cpu-loras"): "a replica holds all its adapters, and any may share a batch, so leave it out",
    ("--lora-dtype", "--fully-sharded-loras"): "an adapter has its model's dtype and is split like it, so leave it out",
    ("--runner", "--convert"): "the checkpoint says what it is for, so leave it out, or give --task embed or rerank",
    ("--pooler-config", "--override-pooler-config"): (
        "edit the sentence-transformers files, such as 1_Pooling/config.json, in a copy of the model's folder"
    ),
    ("--speculative-model", "--num-speculative-tokens", "--ngram-prompt-lookup-max"): "use --speculative-config",
    ("--limit-mm-per-prompt",): "only text is served, so leave it out",
    ("--ssl-keyfile", "--ssl-certfile"): "set ssl_keyfile and ssl_certfile under http_options in a Serve config file",
    ("--config",): "give one of Muntin's own config files in place of the model",
}
_SGLANG_ADVICE = {
    ("--enable-hisparse",): "--hisparse-config turns HiSparse on by itself, as in --hisparse-config on",
}
_LLAMA_CPP_ADVICE = {
    ("--cpu-moe", "-cmoe", "--n-cpu-moe", "-ncmoe"): f"a GPU's model computes nothing on the CPU. {_EXPERT_SLOTS}",
}
WITHOUT_EQUIVALENT = {
    flag: f"{program}'s {flag} has no equivalent: {advice}"
    for program, table in (("vLLM", _VLLM_ADVICE), ("SGLang", _SGLANG_ADVICE), ("llama.cpp", _LLAMA_CPP_ADVICE))
    for flags, advice in table.items()
    for flag in flags
}
"""The message that refuses each of these flags, and says what to do instead."""
