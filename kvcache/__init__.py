"""The hybrid paged KV cache: sizing, page bookkeeping, prefix caching and slab storage. Start reading at `cache`."""
