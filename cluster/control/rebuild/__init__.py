"""The controller's side of a live rebuild of a KV cache. `docs/rebuild.md` describes the protocol.

`target` works out the new size, `transaction` decides each next step, and `coordinator` carries it out and commits.
"""
