"""The engine, which runs on rank 0: schedule a step, run the model, sample, and commit. It needs no Ray."""

from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import asdict
from typing import NamedTuple

from kvcache.cache import HybridKVCache
from kvcache.transfers import TieredKVCache, Transfer
from workers.cpu_info import usable_cores
from workers.distributed.channel import PlanChannel, Rendezvous
from workers.engine.chunk_sizes import ChunkSizes
from workers.engine.grammars import GrammarCompiler
from workers.engine.model_runner import LoadedShard, ModelRunner
from workers.engine.prompt_logprobs import score_prompts
from workers.engine.rebuild_participant import AllocationFailed, RebuildParticipant, ResizePlan
from workers.engine.sampler import PendingSamples, Sampler
from workers.engine.scheduled_step import ScheduledStep
from workers.engine.scheduler import Scheduler
from workers.kernels.reference import ReferenceKernels
from workers.messages import Request, RequestOutput
from workers.model.sharding import Shard
from workers.model.weights_identity import WeightsIdentity, changed_during_load, files_version, identify
from workers.spec import EngineSpec
from workers.status import CacheOutcome, EngineStatus, LoadMeter


class _LaunchedStep(NamedTuple):
    step: ScheduledStep
    samples: PendingSamples


class Engine:
    """One replica of a model: its scheduler, its KV cache's bookkeeping, and rank 0's model runner.

    With tensor parallelism, each other rank runs `ModelRunner(spec, channel).follow()` in a process of its own.
    """

    def __init__(self, spec: EngineSpec, rendezvous: Rendezvous | None = None, meter: LoadMeter | None = None) -> None:
        self._spec = spec
        self._channel = PlanChannel(Shard(rank=0, tp_size=len(spec.seats)), rendezvous or Rendezvous())
        self.runner = ModelRunner(spec, self._channel, meter)
        shards = self._await_shards()
        self.weights = self._identify_weights(shards)
        self.weight_cache = max((shard.weight_cache for shard in shards), key=list(CacheOutcome).index)
        if self.runner.copier:
            # The back end is part of the identity, since it chooses the order of the elements in a page.
            page_format = f"{spec.dtype} {spec.kv_cache_dtype} {type(self.runner.kernels)}"
            identity = f"{self.weights.contents} {self.weights.version} {page_format}"
            tier = self.runner.copier.open_index(identity)
            self.cache: HybridKVCache = TieredKVCache(spec.geometry, tier, self._start_transfer)
        else:
            self.cache = HybridKVCache(spec.geometry)
        self.scheduler = Scheduler(self.cache, self._chunk_sizes())
        self._sampler = Sampler(
            self.runner.kernels,
            slots=spec.geometry.max_running_requests,
            vocabulary=spec.model.vocabulary,
            device=self.runner.storage.device,
        )
        self.overlaps = self.runner.kernels.is_asynchronous
        self._launched: _LaunchedStep | None = None  # the step that has yet to be committed
        self.grammars = GrammarCompiler(spec.tokenizer or spec.folder)
        self.rebuilds = RebuildParticipant(self.scheduler, self._resize_ranks, spec.revision)

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting or self._launched)

    def status(self) -> EngineStatus:
        return EngineStatus(
            geometry=self.cache.geometry,
            revision=self.rebuilds.revision,
            running=len(self.scheduler.running),
            waiting=len(self.scheduler.waiting),
            usage=self.cache.usage(),
        )

    def step(self) -> list[RequestOutput]:
        """Run one forward pass for all scheduled requests, and return what is new for each.

        An engine that `overlaps` does not wait for this pass, and returns the tokens of the one before. The device then
        always has a pass queued while the host schedules, commits and prepares to sample.
        """
        step = self.scheduler.schedule()
        if step is None:
            return self._commit()
        self._channel.send(step.batch)
        logits = self.runner.run(step.batch)
        outputs = self._commit()  # The forward pass can do without the last tokens, but grammars and penalties cannot.
        prompt_outputs, logits = score_prompts(step, logits)
        self._launched = _LaunchedStep(step, self._sampler.start(logits, step.sampled_requests))
        self.scheduler.advance(step)
        return outputs + prompt_outputs + ([] if self.overlaps else self._commit())

    def generate(self, requests: Iterable[Request]) -> dict[str, RequestOutput]:
        """Run requests to their ends, and return each one's whole output by its id. The ids must be distinct."""
        for request in requests:
            _check_length(request, self._spec)
            self.scheduler.add(request, self.grammars.make(request))
        outputs: dict[str, RequestOutput] = {}
        while self.busy:
            for output in self.step():
                output.merge_into(outputs)
        self.cache.finish_transfers()
        return outputs

    def close(self) -> None:
        self.runner.close()

    def _commit(self) -> list[RequestOutput]:
        """Wait for the step that was launched last, if it is still open, and commit its tokens."""
        launched, self._launched = self._launched, None
        return self.scheduler.commit(launched.step, launched.samples.wait()) if launched else []

    def _chunk_sizes(self) -> ChunkSizes | None:
        """Return how a defaulted chunk grows, or None if it does not. The reference kernels are too slow for that."""
        spec = self._spec
        if not spec.geometry.prefill_may_grow or isinstance(self.runner.kernels, ReferenceKernels):
            return None
        return ChunkSizes(spec.model, threads=sum(seat.threads or len(usable_cores()) for seat in spec.seats))

    def _await_shards(self) -> list[LoadedShard]:
        """Wait until every rank has loaded, and guard the files that the others have mapped."""
        others: list[LoadedShard] = self._channel.receive()
        for shard in others:
            if shard.mapped_file:
                self.runner.guard(shard.mapped_file)
        return [self.runner.loaded, *others]

    def _identify_weights(self, shards: list[LoadedShard]) -> WeightsIdentity:
        """Identify what the ranks have read. Refuse files that changed meanwhile."""
        version = shards[0].files_version
        if any(shard.files_version != version for shard in shards):
            raise changed_during_load(self._spec.folder)
        note = self.runner.identity_note
        if note and (known := note.read()) and files_version(self._spec.folder) == version:
            return WeightsIdentity(**known)
        identity = identify(self._spec.folder, self._spec.model, version)
        if note:
            note.write(asdict(identity))
        return identity

    def _start_transfer(self, transfer: Transfer) -> Future[bool]:
        """Start a copy to or from the host tier on every rank."""
        self._channel.send(transfer)
        return self.runner.start_transfer(transfer)

    def _resize_ranks(self, resize: ResizePlan) -> None:
        """Resize the KV cache's storage on every rank, and wait for all of them."""
        self._channel.send(resize)
        results = [self.runner.resize(resize), *self._channel.receive()]
        if errors := [error for error in results if error]:
            raise AllocationFailed("; ".join(errors))


def _check_length(request: Request, spec: EngineSpec) -> None:
    """Refuse a request that cannot fit, since the kernels check no bounds. A server makes this check earlier."""
    longest = min(spec.model.max_length, spec.geometry.full_pages * spec.geometry.page_size)
    if not request.prompt or len(request.prompt) + request.max_tokens > longest:
        raise ValueError(f"request {request.id!r} must have a prompt, and at most {longest} tokens with its reply")
