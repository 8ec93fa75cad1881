"""The kernel back ends. All kernel fusion lives here, so that no model family needs a fast copy of itself.

`interface` says what a back end provides, and `selection` chooses one: `cpu` (numba), `gpu` (Triton) or `reference`
(plain PyTorch). The other modules hold what several of them share.
"""
