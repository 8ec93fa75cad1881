"""The Triton back end. `backend` puts it together; `docs/gpu.md` describes it.

- `attention`, `heads` and `softmax`: attention with GQA, paged or without a cache, RoPE and the KV cache writes.
- `compressed`, `compressor`, `indexer` and `rope`: compressed attention (DeepSeek-V4).
- `delta_rule`, `delta_chunks`, `delta_heads` and `convolution`: Gated DeltaNet, in decode and in prefill.
- `matmul`, `embedding`, `unpack` and `weights`: matrix products and look-ups on weights that stay packed.
- `lora` and `adapters`: the batched LoRA kernels, and the adapters' memory.
- `router` and `moe`: the fused MoE.
- `rowwise`, `gates` and `hyper_connections`: norms, activations, output gates and residual connections.
- `penalties` and `sampling`: the way from logits to tokens.
- `device_batch`, `pages`, `graphs` and `serving`: attention metadata, page tables, CUDA graphs and the warm-up.
- `assembler` and `triton_cache`: what compiles the kernels, and where they are kept.

Each kernel stands beside the function that launches it. A launch may depend on the shapes of tensors but never on their
values, so nothing here waits for the device and a CUDA graph can replay any of it.

The kernels share some conventions. Names in capitals are compile-time constants, and a pointer that is None compiles
its feature out. A row is one token of the batch. `pages` holds page addresses, `table_starts` says where in it each
row's request begins, and `region` is a layer's offset within a page, in elements. `BLOCK` is usually a row's or a
head's size rounded up to a power of two.
"""
