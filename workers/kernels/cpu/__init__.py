"""The tuned CPU back end.

A model's forward pass is recorded once as a tape of instructions (`backend`, `tape`). For each step a team of threads
runs the whole tape in one compiled call (`team`), so Python is not involved between layers. The kernels (`linear`,
`attention`, `rowwise`, `sample`) are numba functions over the vectors and register tiles of `simd` and `tile`.
"""
