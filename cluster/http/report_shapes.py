"""The shapes of the control routes' reports, for the OpenAPI document. They leave some fields to `docs/api.md`."""

from typing import Literal

from typing_extensions import TypedDict  # pydantic needs this one before Python 3.12

from cluster.state import GroupState, LoadPhase, ModelState
from workers.model.pooling import ModelTask
from workers.spec import DeviceKind
from workers.speculation import SpeculationMethod
from workers.status import CacheOutcome


class LoadProgress(TypedDict):
    """How far a model's download or load has come. The bytes are those of the present phase, and 0 while it waits."""

    phase: LoadPhase
    done_bytes: int
    total_bytes: int


class LoadedReplica(TypedDict):
    """How a replica was loaded. The last two fields are null until it is ready."""

    id: str
    load_seconds: float | None
    weight_cache: CacheOutcome | None


class ReplicaReport(LoadedReplica):
    state: GroupState
    devices: list[str]
    pids: list[int]
    running: int
    waiting: int


class AdapterReport(TypedDict):
    """One LoRA adapter. Its rank is null until it is checked, and its bytes are while its base is unloaded."""

    name: str
    model: str
    state: Literal["ready", "loading", "unloaded", "failed"]
    error: str | None
    rank: int | None  # the highest of any layer
    bytes: int | None
    added: bool


class AddedAdapter(AdapterReport):
    base_model: str


class SpeculationReport(TypedDict):
    """How a model speculates. It is null for an embedder or a reranker, and until the model is described."""

    method: SpeculationMethod
    model: str | None  # the drafter, if that is a second checkpoint
    num_speculative_tokens: int  # the longest draft; 0 if the method is off


class DrafterReport(TypedDict):
    """What a drafter in a second checkpoint takes of each device. `bytes` is the sum."""

    weight_bytes: int
    working_bytes: int
    cache_bytes: int
    bytes: int


class ModelReport(TypedDict):
    name: str
    state: ModelState
    error: str | None
    task: ModelTask | None  # These three are null until the model is described.
    max_model_len: int | None
    dimensions: int | None  # of an embedder's vectors
    speculation: SpeculationReport | None
    adapters: list[AdapterReport]
    progress: LoadProgress | None
    pinned: bool
    added: bool
    idle_timeout: float | None
    why_unloaded: str | None
    configured_replicas: int
    elastic: bool
    max_replicas: int
    wanted_replicas: int  # what it should have now, between the two above
    shortfall: str | None
    last_used: float | None
    restart_at: float | None
    replicas: list[ReplicaReport]


class ModelDeleted(TypedDict):
    id: str
    object: str
    deleted: bool


class AdapterChanges(TypedDict):
    added: list[str]
    changed: list[str]
    removed: list[str]
    kept: list[str]


class AppliedChanges(TypedDict):
    """The names of the models that a configuration has changed, and of the cluster keys."""

    added: list[str]
    changed: list[str]
    removed: list[str]
    kept: list[str]  # they were added at run time, and the configuration does not name them
    keys: list[str]
    adapters: AdapterChanges
    summary: str


class ModelTraffic(TypedDict):
    """A model's open requests, and its speed over about the last minute. A speed is null if nothing has shown it."""

    requests_in_flight: int
    tokens_per_second: float | None  # of all requests together, while the model was at work
    time_to_first_token_seconds: float | None
    time_per_output_token_seconds: float | None
    draft_acceptance_rate: float | None  # the share of the draft tokens that were accepted
    drafted_output_share: float | None  # the share of the generated tokens that were accepted drafts


class ClusterModelReport(ModelReport):
    traffic: ModelTraffic


class KeyReport(TypedDict):
    """What an API key has used since the server started."""

    name: str
    requests: int
    prompt_tokens: int
    generated_tokens: int
    refused: int


class DeviceReport(TypedDict):
    """One device. `used_bytes` includes `in_transit_bytes`, which are reserved for a move between models."""

    id: str
    node: str
    kind: DeviceKind
    memory_bytes: int
    used_bytes: int
    in_transit_bytes: int
    models: list[str]
    error: str | None


class ClusterReport(TypedDict):
    """It also has `nodes`, `events`, `gateways` and `controller`."""

    devices: list[DeviceReport]
    models: list[ClusterModelReport]


class CacheGeometry(TypedDict):
    """The sizes of the pools, on each device. Those of a pool that the model does not have are 0."""

    page_size: int
    num_pages: int
    num_tokens: int
    num_swa_pages: int
    swa_num_tokens: int
    swa_full_tokens_ratio: float
    num_state_slots: int
    state_slot_bytes: int
    moe_cache_size: int  # the expert slots; 0 for a dense model
    bytes: int  # of the KV cache alone


class ExpertCacheReport(TypedDict):
    """A MoE model's expert slots on each device. `bytes` is a part of `weight_bytes`."""

    slots: int
    min_slots: int
    experts: int
    slot_bytes: int
    bytes: int
    host_bytes: int  # of each rank


class HiSparseReport(TypedDict):
    """HiSparse's hot buffers on each device, and the compressed entries that each rank keeps in host memory."""

    device_buffer_size: int
    bytes: int
    host_bytes: int


class SlotTrafficReport(TypedDict):
    """What rank 0's expert slots or hot buffers have served. A step that streams whole layers counts only in bytes."""

    hits: int
    misses: int
    fetched_bytes: int
    hit_rate: float | None  # null before the first hit or miss


class PoolReport(TypedDict):
    """The pages of a pool, or the slots of a state pool."""

    free: int
    cached: int
    locked: int


class SavingReport(TypedDict):
    """The prompt tokens that would not have been computed again if a pool had `more_bytes` than it has now."""

    more_bytes: int
    tokens: int


class PoolDemandReport(TypedDict):
    """What requests have asked of one pool. `would_save` is for 2, 4 and 8 times its present size."""

    hit_tokens: int
    evicted_pages: int
    preemptions: int
    would_save: list[SavingReport]


class DemandReport(TypedDict):
    """A replica's totals since it started. A pool that the model does not have is null."""

    prompt_tokens: int
    full: PoolDemandReport | None
    swa: PoolDemandReport | None
    state: PoolDemandReport | None


class CacheReplica(LoadedReplica):
    geometry: CacheGeometry
    full: PoolReport
    swa: PoolReport
    state: PoolReport
    demand: DemandReport | None  # null for an embedder or a reranker
    moe_cache: SlotTrafficReport | None
    hisparse: SlotTrafficReport | None


class HostTierReport(TypedDict):
    node: str
    replica: str | None
    used_bytes: int
    num_tokens: int
    swa_num_tokens: int
    snapshots: int
    saved_bytes: int
    loaded_bytes: int
    failed_transfers: int


class HostCacheReport(TypedDict):
    bytes: int  # of each tier
    tiers: list[HostTierReport]


class CacheReport(TypedDict):
    """It also has the KV cache's limits and its last rebuild. Its sizes are null if the model cannot be placed."""

    model: str
    task: ModelTask | None
    elastic: bool  # whether its KV cache follows demand
    weight_bytes: int | None
    adapter_bytes: int | None
    weight_formats: list[str] | None
    kv_cache_dtype: str | None
    speculation: SpeculationReport | None
    drafter: DrafterReport | None
    geometry: CacheGeometry | None
    moe_cache: ExpertCacheReport | None
    hisparse: HiSparseReport | None
    host_cache: HostCacheReport | None
    replicas: list[CacheReplica]
