"""The forward pass: the blocks of a transformer, written once for every family and every kernel back end.

A block is built from one rank's shard of its description, and holds that rank's weights in the back end's form.
Called with the hidden states, it returns its update to the residual, already all-reduced. Start at `decoder.py`,
or at `pooling.py` for embedders and rerankers.

A back end reuses the memory of an intermediate once no name refers to it, so keep large ones short-lived.
In the shapes in comments, `tokens` counts the batch's tokens. Heads, experts and the intermediate size are this rank's.
"""
