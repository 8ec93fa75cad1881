"""The controller's side of a live rebuild of a KV cache. `docs/rebuild.md` describes the protocol.

`coordinator` answers an operator, `target` works out the new size, `transaction` decides each next step, and `driver`
carries it out and commits.
"""
