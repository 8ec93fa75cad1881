"""Lists the fields of OpenAI's, Anthropic's and other servers' APIs that would change a reply if they were ignored.

A route refuses those of them that it does not read. So a field of one route, sent to another, is refused as well.
"""

from typing import Any

HarmlessValues = dict[str, tuple[Any, ...]]
"""For each unsupported field, the values at which it changes nothing and is ignored."""


def at_any_value(names: str) -> HarmlessValues:
    """Refuse the fields in `names`, which are separated by spaces, whatever their value."""
    return dict.fromkeys(names.split(), ())


def unless_empty(names: str) -> HarmlessValues:
    """Refuse the fields in `names`, which are separated by spaces, unless they are false, zero or empty."""
    return dict.fromkeys(names.split(), (False, "", [], {}))


IN_A_PROMPT: HarmlessValues = {
    # Stored state
    **unless_empty("previous_response_id previous_response previous_input_messages conversation container thread"),
    # Other forms of input
    **unless_empty("prompt messages input instructions system suffix documents images image_data prompt_embeds"),
    # Tools
    **unless_empty("tools functions mcp_servers"),
    "function_call": ("none", "auto"),
    # Templates and reasoning
    **unless_empty("chat_template chat_template_kwargs continue_final_message reasoning"),
    **at_any_value("thinking think enable_thinking reasoning_effort add_special_tokens"),
    "add_generation_prompt": (True,),
    # Shortening
    **unless_empty("truncate_prompt_tokens compaction"),
}

_IN_POOLING: HarmlessValues = {
    # Other forms of input, and other prompts
    **unless_empty("messages prompt instruction instruct task chat_template chat_template_kwargs late_chunking"),
    # Other results
    **dict.fromkeys(("normalize", "normalized", "use_activation", "activation"), (True,)),
    **unless_empty("stream lora lora_path extra_body"),
    # Shortening
    **at_any_value("truncation_side truncation_direction"),
}

IN_AN_EMBEDDING: HarmlessValues = _IN_POOLING | {
    **unless_empty("output_dimension output_dimensionality return_multivector return_sparse"),
    **dict.fromkeys(("embedding_type", "embedding_types", "output_dtype"), ("float", ["float"])),
    "embed_dtype": ("float32",),
    "endianness": ("native", "little"),
}

IN_A_RERANKING: HarmlessValues = _IN_POOLING | {
    **unless_empty("top_k raw_scores max_tokens_per_query prompt_name"),
    "rank_fields": ([], ["text"]),
    "add_special_tokens": (True,),
}

IN_A_GENERATION: HarmlessValues = IN_A_PROMPT | {
    # Length and stopping
    **at_any_value(
        "max_tokens max_completion_tokens max_output_tokens max_new_tokens n_predict num_predict max_length"
    ),
    **unless_empty("min_new_tokens stop stop_sequences stop_regex no_stop_trim repetition_detection"),
    **at_any_value("thinking_token_budget thinking_budget"),
    # Sampling
    **unless_empty("logit_bias allowed_token_ids bad_words logits_processors custom_logit_processor use_beam_search"),
    **unless_empty("top_a mirostat dry_multiplier xtc_probability dynatemp_range no_repeat_ngram_size watermarking"),
    **dict.fromkeys(("n", "best_of", "num_beams", "length_penalty", "repeat_penalty", "typical_p", "tfs_z"), (1,)),
    **unless_empty("lora lora_path sampling_params options extra_body moderation"),
    "do_sample": (True,),
    # Formats
    **unless_empty(
        "structured_outputs guided_json guided_regex guided_choice guided_grammar guided_whitespace_pattern"
    ),
    **unless_empty("structural_tag json_schema grammar regex ebnf format output_format output_config text"),
    "response_format": ({"type": "text"},),
    # What the reply holds
    "parallel_tool_calls": (True,),
    "reasoning_format": ("auto", "parsed", "deepseek"),
    **unless_empty("audio echo logprobs top_logprobs logprob_token_ids n_probs return_token_ids"),
    **unless_empty("return_tokens_as_token_ids return_prompt_text"),
    **at_any_value("prompt_logprobs"),
    **dict.fromkeys(("include_reasoning", "separate_reasoning"), (True,)),
}
