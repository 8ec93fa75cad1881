"""The dense MLP, plain or gated (SwiGLU, GeGLU), sharded along its intermediate size."""

from workers.kernels.interface import Rows
from workers.layers.loader import WeightLoader
from workers.model.description import DenseMLP
from workers.model.tensors import Norm


class MLP:
    """Maps normed hidden states to this rank's partial sum, which the caller all-reduces."""

    def __init__(self, mlp: DenseMLP, loader: WeightLoader) -> None:
        self._kernels = loader.kernels
        self._activation = mlp.activation
        self._gate_up_proj = loader.matrix(mlp.up, gate=mlp.gate)
        self._down_proj = loader.matrix(mlp.down)

    def __call__(self, normed: Rows) -> Rows:
        activated = self._kernels.linear(normed, self._gate_up_proj, self._activation)  # [tokens, intermediate]
        return self._kernels.linear(activated, self._down_proj)  # [tokens, hidden]


class MLPBlock:
    """A dense layer's feed-forward block: pre-norm, MLP and all-reduce."""

    def __init__(self, mlp: DenseMLP, norm: Norm, loader: WeightLoader) -> None:
        self._kernels = loader.kernels
        self._norm = loader.norm(norm)
        self._mlp = MLP(mlp, loader)

    def __call__(self, hidden_states: Rows) -> Rows:
        partial_sum = self._mlp(self._kernels.norm(hidden_states, self._norm))
        return self._kernels.all_reduce(partial_sum)
