"""The weight cache: a model's matrices on disk, in the form in which a back end holds them. Start at `loading`.

Most of a load is repacking, so the result is kept. On a CPU the mapped file is the weights, and all replicas on a node
share it. The cache is disposable: whatever is wrong with it costs time, and never changes an answer.
"""
