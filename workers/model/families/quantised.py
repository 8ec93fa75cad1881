"""Gives each matrix of a description the format that `config.json` implies, so that it can be sized before a download.

The config does not tell everything, so `workers.model.tensor_matching` corrects the result by the files' headers.
"""

from dataclasses import replace

from workers.model.description import (
    Compressor,
    Indexer,
    ModelDescription,
    MoE,
    MoERouter,
    PerLayerEmbeddings,
    find,
    map_pieces,
)
from workers.model.families.config import Config
from workers.model.families.quant_methods import fp8_block, method_of, rules_of
from workers.model.file_layouts import FileLayout, LayoutKind, Scheme
from workers.model.quantisation import MXFP4
from workers.model.tensors import ExpertMatrices, Linear, with_scheme


def with_quantisation(model: ModelDescription, config: Config) -> ModelDescription:
    """Apply `quantization_config` to a family's description. Raise `ModelError` for an unsupported format."""
    values = config.get("quantization_config") or config.get("compression_config")
    if not values:
        return model
    quantisation = Config(values).with_defaults(expert_dtype=config.get("expert_dtype"))
    rules = rules_of(quantisation)
    method = method_of(quantisation)
    spared = _seldom_quantised(model)
    embeddings = {model.embedding.name, *(each.table.name for each in find(model, PerLayerEmbeddings))}

    def scheme_for(module: str, torch_class: str = "Linear") -> Scheme | None:
        return next((rule.scheme for name in (module, torch_class) for rule in rules if rule.matches(name)), None)

    def linear(matrix: Linear) -> Linear:
        if matrix.name in spared or (matrix.transposed and method != "gptq"):  # The others skip GPT-2's Conv1D.
            return matrix
        return with_scheme(matrix, scheme_for(matrix.name, "Embedding" if matrix.name in embeddings else "Linear"))

    def experts(matrices: ExpertMatrices) -> ExpertMatrices:
        if method == "mxfp4" or quantisation.choice("expert_dtype", ("fp4", "fp8"), "fp8") == "fp4":
            kind = LayoutKind.FP4_BLOCKS if matrices.stacked else LayoutKind.FP4
            return with_scheme(matrices, Scheme(MXFP4, FileLayout(kind)))
        if matrices.transposed:
            return matrices
        return with_scheme(matrices, scheme_for(matrices.unstacked().name.format(0).removesuffix(".weight")))

    quantised: ModelDescription = map_pieces(map_pieces(model, Linear, linear), ExpertMatrices, experts)
    return replace(quantised, fp8_block=fp8_block(quantisation))


def _seldom_quantised(model: ModelDescription) -> set[str]:
    """Name the matrices that quantisers leave alone without listing them."""
    matrices = [router.linear for router in find(model, MoERouter)]
    matrices += [moe.shared_gate for moe in find(model, MoE) if moe.shared_gate]
    matrices += [indexer.head_weights for indexer in find(model, Indexer)]
    matrices += [each for compressor in find(model, Compressor) for each in (compressor.values, compressor.gates)]
    return {matrix.name for matrix in matrices}
