"""The dense MLP, plain or gated (SwiGLU, GeGLU), sharded along its intermediate size."""

from workers.kernels.interface import Rows
from workers.layers.loader import WeightLoader
from workers.model.description import DenseMLP
from workers.model.tensors import Norm


class MLP:
    """Maps normed hidden states to this rank's partial sum, which the caller all-reduces."""

    def __init__(self, mlp: DenseMLP, loader: WeightLoader) -> None:
        self._activation = mlp.activation
        self._gate_up_proj = loader.linear(mlp.up, gate=mlp.gate)
        self._down_proj = loader.linear(mlp.down)

    def __call__(self, normed: Rows) -> Rows:
        activated = self._gate_up_proj(normed, self._activation)  # [tokens, intermediate]
        return self._down_proj(activated)  # [tokens, hidden]


class MLPBlock:
    """A dense layer's feed-forward block: the pre-norm if it has one, the MLP and an all-reduce."""

    def __init__(self, mlp: DenseMLP, norm: Norm | None, loader: WeightLoader) -> None:
        self._kernels = loader.kernels
        self._norm = loader.optional_norm(norm)
        self._mlp = MLP(mlp, loader)

    def __call__(self, hidden_states: Rows) -> Rows:
        partial_sum = self._mlp(self._kernels.norm(hidden_states, self._norm) if self._norm else hidden_states)
        return self._kernels.all_reduce(partial_sum)
