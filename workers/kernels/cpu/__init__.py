"""The tuned CPU back end. It records the forward pass once as a tape, and a team of threads replays it at each step.

The tape does for a CPU what a CUDA graph does for a GPU: it keeps Python out of the way between layers.

1. Record. When the model loads, its forward pass is called once, without a batch. Each `Kernels` operation in
   `backend` computes nothing: it reserves a buffer for its result (`memory`) and appends instructions to the tape
   (`program`, `products`, `attention_layers`, `moe_layers`, `adapters`). An instruction is a flat record of an opcode,
   addresses and sizes (`tape`). The weights have been put in the kernels' order by then (`packer`).
2. Replay. For each step, a thread team (`team`) runs the tape in one compiled call, without the GIL. The `interpreter`
   gives each thread a range of each instruction's tasks, and a thread that has finished steals from the others. The
   few operations that have no kernel run in PyTorch, between two stretches of tape.

A lone request's row gets the same bits whether it is decoded by itself or verified in a draft. Draft lengths follow
measured timings, so a kernel that summed in another order for more rows would make greedy text vary from run to run.

The kernels are numba functions (`jit`), written over the pointers and vectors of `simd` and the register `tile`:

- `linear`: matrix products, with bias and the activation of a gated MLP fused in. `wide_linear` is a faster
  form for many rows in float32.
- `quantised`: the same over quantised weights. Its `format_kernels` are compiled for each format that a model has:
  `unpack` reads the format from the `quant_layout`, and `integer_tile` has the integer dot products.
- `kv_write`: QK norm, RoPE and KV cache writes.
- `attention`: paged attention with GQA, sliding windows and sinks. `attention_plan` finds shared prefixes and splits
  long ones among threads, and `attention_loop` is the online softmax. `fp8` converts the entries of an FP8 KV cache.
- `uncached_attention`: attention over the packed inputs of an embedder or a reranker, which has no KV cache.
- `recurrent`: Gated DeltaNet layers, whose two halves are `convolution` and `delta_rule`. `state_slots` finds their
  states, and `denormals` keeps a decaying one from slowing them down.
- `lora`: the low-rank updates of LoRA adapters.
- `moe`: mixture-of-experts (MoE) layers, and their softmax router.
- `rowwise`: embedding, RMS and layer norms, residual additions, sigmoid gates and copies.
- `all_reduce`: the shared-memory all-reduce and barrier between tensor-parallel ranks.
- `sampling`: temperature, top-k, top-p and min-p. Python calls it directly, outside the tape.
"""
