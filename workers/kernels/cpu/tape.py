"""The tape's format: the records that the back end writes and the kernels read.

A pointer field holds an address, and 0 stands for none. Fields that an opcode does not use are 0.
"""

from enum import IntEnum
from typing import Any

import numpy as np

MAX_ROWS = 640
"""The most rows in one run of a decoder's tape. Larger batches run in parts, so the buffers never grow."""


class Opcode(IntEnum):
    """What an instruction does. `interpreter` maps each to its kernel."""

    EMBED = 0  # Look up token embeddings.
    NORM = 1  # Apply an RMS or layer norm, after an optional residual addition.
    ADD = 2  # Add the source to the residual in the target.
    LINEAR = 3  # Multiply by a packed matrix.
    WRITE_KV_CACHE = 4  # Norm keys and values, apply RoPE to the keys, and store both in their pages.
    ATTEND = 5  # Norm the queries, apply RoPE, and attend over the KV cache.
    SELECT_SAMPLED = 6  # Copy only the rows that need logits.
    COPY = 7
    ALL_REDUCE = 8  # Sum the parts that all ranks have copied to shared memory.
    BARRIER = 9  # Wait for the other ranks.
    CAST = 10  # Convert float32 rows to the type that matrix products take.
    MOE_SORT = 11  # Work out the order that groups the rows by expert.
    MOE_DISPATCH = 12  # Copy the rows into that order.
    MOE_LINEAR = 13  # Multiply each expert's rows by its matrix.
    MOE_COMBINE = 14  # Sum each row's expert outputs under its routing weights.
    QUANTISE = 15  # Round rows to 8 bits, for integer dot products.
    REORDER = 16  # Put each row's elements in the order of a quantised matrix's columns.
    NORM_RESIDUAL = 17  # Do what NORM does, in place and in float32.
    PREPARE_HEADS = 18  # Apply a norm and RoPE to some heads, in place.
    ATTEND_UNCACHED = 19  # Attend within each of the step's inputs.
    LORA_SHRINK = 20  # Multiply rows by their adapter's A. The next LINEAR multiplies that by its B.
    SIGMOID_GATE = 21  # Multiply the target by the sigmoid of the source.
    CONVOLVE = 22  # Convolve a recurrent layer's queries, keys and values in place, and update their history.
    DELTA_RULE = 23  # Update each head's recurrent state, and norm and gate its output.
    MOE_CHOOSE = 24  # Choose each row's experts from the router's logits, and weigh them.


class ActivationCode(IntEnum):
    """The activation of a linear layer."""

    NONE = 0
    SILU = 1
    GELU_TANH = 2
    GELU = 3


INSTRUCTION = np.dtype(
    [
        ("opcode", np.int64),
        ("sampled", np.int64),  # whether it runs over the sampled rows, rather than all
        # The input and output rows. Strides are in elements.
        ("source", np.int64),
        ("source_stride", np.int64),
        ("target", np.int64),
        ("target_stride", np.int64),
        ("width", np.int64),  # elements in a row of the target
        # NORM: rows to add to the source first; LINEAR: the gate; MOE_SORT: the counts; MOE_COMBINE: the routes.
        ("update", np.int64),
        ("update_stride", np.int64),
        # Weights: a packed matrix, those of a norm or a convolution, MOE_CHOOSE's scales, or REORDER's order.
        ("weights", np.int64),
        ("bias", np.int64),  # for EMBED, the embeddings of token types
        ("value_weights", np.int64),  # the weights of the norm on attention's values
        ("depth", np.int64),  # a packed matrix's inputs
        ("panels", np.int64),  # its number of panels
        ("gated", np.int64),
        ("activation", np.int64),  # an `ActivationCode`
        ("experts", np.int64),  # how many experts this rank holds; for MOE_CHOOSE, all ranks
        ("expert_bytes", np.int64),  # from the first expert's weights, terms, bias or order to the next one's
        ("renormalises", np.int64),  # MOE_CHOOSE: whether the chosen experts' weights are scaled to add up to 1
        ("kernel", np.int64),  # the address of the kernel for a quantised matrix's format, or for a recurrent layer
        ("terms", np.int64),  # its scales and the like
        ("raised", np.int64),  # QUANTISE: this and the next are what `quantise_unit` needs to know of the weights
        ("groups", np.int64),
        ("remainders", np.int64),  # whether each rounded row is followed by one with what the rounding left over
        # LoRA.
        ("lora", np.int64),  # the layer's table of adapters
        ("lora_plan", np.int64),  # which rows have which adapter in this step
        ("first_strip", np.int64),  # LINEAR: where its outputs begin among those of the table, in strips of 16
        # Fields whose meaning depends on the opcode.
        # `table` is, for EMBED, the position embeddings; for attention, RoPE's cos/sin; for MoE, the sort order; and
        # for DELTA_RULE, the key head of each value head.
        ("table", np.int64),
        # `first` and `count` are, for EMBED, this rank's tokens; for attention, its query heads; for ALL_REDUCE and
        # BARRIER, this rank and the tensor-parallel size; and for MoE, its first expert and the experts per row.
        # `count` is also the number of a recurrent layer's value heads, and of SIGMOID_GATE's gates in a row.
        ("first", np.int64),
        ("count", np.int64),
        # Attention.
        ("kv_heads", np.int64),
        ("heads_per_kv_head", np.int64),  # the GQA group size
        ("head_dim", np.int64),
        ("rotary_dim", np.int64),  # how many of a head's first elements RoPE rotates
        ("window", np.int64),
        ("sinks", np.int64),
        ("bidirectional", np.int64),
        # Recurrent layers. See `DeltaRuleLayer`.
        ("key_heads", np.int64),
        ("key_dim", np.int64),
        ("value_dim", np.int64),
        ("decay_rates", np.int64),
        ("dt_bias", np.int64),
        # Where the layer's KV cache or recurrent state lies.
        ("pool", np.int64),
        ("slabs", np.int64),  # an array of each slab's address
        ("slab_pages", np.int64),
        ("page_bytes", np.int64),
        ("page_size", np.int64),
        ("element_bytes", np.int64),  # 1 in an FP8 cache, and else those of the pool or SIGMOID_GATE's target
        ("region", np.int64),  # where the layer begins in a page, in bytes
        ("next_linear", np.int64),  # LINEAR: the index of the next unquantised one, whose weights it prefetches
        # Scalars.
        ("scale", np.float32),
        ("update_scale", np.float32),
        ("epsilon", np.float32),
        ("value_epsilon", np.float32),
        ("soft_cap", np.float32),
        ("limit", np.float32),  # this and the next two are those of an `Activation`
        ("offset", np.float32),
        ("sharpness", np.float32),
    ],
    align=True,
)
"""One operation of the forward pass. It is written once, and never changes."""

STEP = np.dtype(
    [
        # The step's `Batch`: its sizes, and the addresses of its arrays.
        ("rows", np.int64),
        ("sampled_rows", np.int64),
        ("tokens", np.int64),
        ("positions", np.int64),
        ("table_starts", np.int64),
        ("pages", np.int64),
        ("page_columns", np.int64),
        ("sampled", np.int64),
        ("token_types", np.int64),
        ("state_sources", np.int64),
        ("state_targets", np.int64),
        # The address of the array that the plan of recurrent layers fills, and its length.
        ("requests", np.int64),
        ("request_count", np.int64),
        # The addresses of the arrays that the plan of attention fills, and their lengths.
        ("spans", np.int64),
        ("span_count", np.int64),
        ("members", np.int64),
        ("items", np.int64),
        ("item_count", np.int64),
        ("kv_heads", np.int64),  # the fewest of any attention layer
        ("page_size", np.int64),  # 0 if the tape has no paged attention, which then needs no plan
        ("uncached", np.int64),  # whether it has attention without a KV cache
        ("partials", np.int64),  # where the parts of split-KV attention leave their results
        ("partial_floats", np.int64),  # the room that each task has there
        ("threads", np.int64),
        # The instructions to run.
        ("start", np.int64),
        ("stop", np.int64),
        ("numbered_from", np.int64),  # the interpreter's number for the instruction at index 0
    ],
    align=True,
)
"""All that changes from one run of the tape to the next."""

Instruction = Any
"""One record of type `INSTRUCTION`, as a kernel sees it."""

StepRecord = Any
"""One record of type `STEP`, as a kernel sees it."""
