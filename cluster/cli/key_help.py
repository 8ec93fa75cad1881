"""What `--help` says of each configuration key. The allowed values and most defaults come from the key's own field."""

from dataclasses import dataclass

from pydantic import BaseModel

from cluster.cli.flags import KEY_OF_FLAG
from cluster.config import CLUSTER_KEYS, ClusterConfig, ModelConfig

HelpRow = tuple[str, str]


@dataclass(frozen=True)
class KeyHelp:
    placeholder: str  # for the value; empty for a switch
    meaning: str
    default: str | None = None  # in words, where the field's own default does not say it


KEYS = {
    "name": KeyHelp("NAME", "The name by which clients ask for the model", default="the model as it was typed"),
    "model_revision": KeyHelp("REVISION", "The version of the model on the hub"),
    "tokenizer": KeyHelp("MODEL", "Where to take the tokenizer and the chat template from", default="the model"),
    "task": KeyHelp("TASK", "What the model is served for. auto reads it from the checkpoint"),
    "adapters": KeyHelp(
        "NAME=PATH,...", "LoRA adapters, by hub id or folder, which clients ask for by name", default="none"
    ),
    "pinned": KeyHelp("", "Load the model at once, and never evict it"),
    "idle_timeout": KeyHelp("SECONDS", "Unload an unpinned model after this long without a request", default="off"),
    "tensor_parallel_size": KeyHelp("N", "The number of devices that each replica is split across"),
    "replicas": KeyHelp("N", "The number of independent copies of the model"),
    "max_replicas": KeyHelp("N", "Add replicas up to this number while requests queue", default="--replicas"),
    "device": KeyHelp("KIND", "Where the model runs. auto chooses GPUs if the cluster has any"),
    "dtype": KeyHelp(
        "DTYPE", "The type to compute in. auto chooses by the device, half is float16 and float is float32"
    ),
    "kv_cache_dtype": KeyHelp("DTYPE", "The KV cache's type. auto is the model's, and fp8 fits more tokens"),
    "speculative_config": KeyHelp(
        "JSON",
        "Speculative decoding, which keeps the text up to rounding. Its method is off, ngram, draft_model or mtp, its "
        "model is the drafter, and its num_speculative_tokens is the longest draft",
        default="ngram, except for an embedder or a reranker",
    ),
    "max_model_len": KeyHelp(
        "TOKENS",
        "The most tokens in a prompt and its reply together, or in one input of an embedder or a reranker",
        default="the model's context length",
    ),
    "max_running_requests": KeyHelp(
        "N",
        "The most requests in one batch",
        default="32 on a CPU, 256 on a GPU; for an embedder or a reranker, 256 and 1024 inputs",
    ),
    "max_prefill_length": KeyHelp(
        "TOKENS",
        "The most prompt tokens in one step of chunked prefill",
        default="128 or more on a CPU, 8192 on a GPU; for an embedder or a reranker, 1024 and 16384",
    ),
    "page_size": KeyHelp("N", "The tokens in one page of the KV cache", default="16, or what the model needs"),
    "memory_ratio": KeyHelp("RATIO", "The largest share of a device's memory that the model may take"),
    "num_tokens": KeyHelp(
        "TOKENS",
        "The size of the KV cache's full pool. Setting it stops the cache from following demand",
        default="what --memory-ratio leaves and the batch can use, and about 1GiB at most on a CPU, to start with",
    ),
    "swa_full_tokens_ratio": KeyHelp(
        "RATIO", "The size of the pool for sliding-window layers, as a share of the full pool", default="0.2"
    ),
    "swa_num_tokens": KeyHelp(
        "TOKENS", "The size of the pool for sliding-window layers", default="set by --swa-full-tokens-ratio"
    ),
    "num_state_slots": KeyHelp(
        "N",
        "The size of the pool for recurrent layers: a slot for each running request, and the rest for snapshots",
        default="as many bytes as the full pool, and at least 1.5 slots for each running request",
    ),
    "moe_cache_size": KeyHelp(
        "N",
        "The expert slots of a MoE model on each device. A slot holds one routed expert of one layer, and the other "
        "experts are fetched from host memory, or on a CPU from a mapped file",
        default="all the experts if they fit, otherwise what the KV cache leaves",
    ),
    "hisparse_config": KeyHelp(
        "JSON",
        "HiSparse, which keeps DeepSeek-V4's 4:1 compressed entries in host memory. Its device_buffer_size is how many "
        "of them each running request has on the device, by default 4 times the model's index_topk",
        default="off",
    ),
    "host_cache": KeyHelp("SIZE", "Host memory in which each replica keeps evicted KV cache pages", default="off"),
    "cpu_devices": KeyHelp(
        "N", "The number of CPU devices that share each node's cores", default="none beside GPUs, otherwise 1"
    ),
    "cpu_device_memory": KeyHelp("SIZE", "The memory of each CPU device", default="an even share of the node's"),
    "weight_cache": KeyHelp("SIZE", "The most disk on each node for packed weights, which make a second load fast"),
    "elastic_cache": KeyHelp("BOOL", "Let the KV caches that have no --num-tokens grow and shrink with demand"),
    "gateways": KeyHelp("N", "The number of processes that take HTTP requests"),
    "load_timeout": KeyHelp("SECONDS", "How long a download may stall, and how long a load may take"),
    "drain_timeout": KeyHelp(
        "SECONDS", "How long running requests get to finish when their replica or the server stops"
    ),
    "hang_timeout": KeyHelp("SECONDS", "How long a replica may show no progress before it is replaced"),
    "wait_for_pinned": KeyHelp(
        "", "Have Serve report the application as running only once the pinned models are ready"
    ),
    "allowed_origins": KeyHelp(
        "A,B", "The web pages that may call the inference routes", default="any with API keys, otherwise none"
    ),
    "keys_file": KeyHelp("FILE", "Named API keys, which are read again whenever the file changes", default="none"),
}

TOKEN_COUNTS = "In a number of TOKENS, 4k is 4000 and 4K is 4096. A file has the same keys, with underscores."

API_KEY_ROW = (
    "--api-key KEY",
    "A key that clients may send, besides those in MUNTIN_API_KEYS. It may be repeated. Other users of this machine "
    "can read a command line, so prefer the variable there.  [default: none]",
)


def model_rows(is_for_serve: bool) -> list[HelpRow]:
    """Describe the flags for a model's keys. `muntin serve` has a default of its own for `pinned`."""
    defaults = {"pinned": "true, unless --idle-timeout is given"} if is_for_serve else {}
    return [_row(ModelConfig, key, defaults.get(key)) for key in ModelConfig.model_fields if key != "model"]


def cluster_rows() -> list[HelpRow]:
    return [_row(ClusterConfig, key) for key in CLUSTER_KEYS]


def _row(section: type[BaseModel], key: str, default: str | None = None) -> HelpRow:
    entry, field = KEYS[key], section.model_fields[key]
    spellings = [flag for flag, its_key in KEY_OF_FLAG.items() if its_key == key]
    default = default or entry.default or _default_as_written(section, key)
    text = f"{entry.meaning}. Takes {field.description}.  [default: {default}]"
    return f"{', '.join(spellings)} {entry.placeholder}".rstrip(), text


def _default_as_written(section: type[BaseModel], key: str) -> str:
    value = section.model_construct().model_dump(mode="json", include={key})[key]
    if isinstance(value, bool):
        return str(value).lower()
    return f"{value:g}" if isinstance(value, float) else str(value)
