"""Rank 0's loop: schedule, run, commit. It needs neither Ray nor a server."""

from collections.abc import Iterable
from concurrent.futures import Future

from kvcache.cache import HybridKVCache
from kvcache.transfers import TieredKVCache, Transfer
from workers.distributed.channel import PlanChannel, Rendezvous
from workers.engine.grammars import GrammarCompiler
from workers.engine.model_runner import ModelRunner
from workers.engine.prompt_logprobs import score_prompts
from workers.engine.rebuild_participant import AllocationFailed, RebuildParticipant, ResizePlan
from workers.engine.sampler import sample
from workers.engine.scheduler import Scheduler
from workers.messages import Request, RequestOutput
from workers.model.folder import weight_files
from workers.model.sharding import Shard
from workers.spec import EngineSpec
from workers.status import EngineStatus


class Engine:
    """For a width above one, each other rank runs `Rank(spec, channel).follow()` in a process of its own."""

    def __init__(self, spec: EngineSpec, rendezvous: Rendezvous | None = None) -> None:
        self._spec = spec
        origin = _origin(spec)  # before any rank reads the weights, which may be replaced meanwhile
        self._channel = PlanChannel(Shard(0, len(spec.seats)), rendezvous or Rendezvous())
        self.runner = ModelRunner(spec, self._channel)
        if self.runner.copier:
            # The order of the elements in a page is the back end's choice.
            tier = self.runner.copier.open_index(f"{origin} {type(self.runner.kernels)}")
            self.cache: HybridKVCache = TieredKVCache(spec.geometry, tier, self._carry)
        else:
            self.cache = HybridKVCache(spec.geometry)
        self.scheduler = Scheduler(self.cache)
        self.grammars = GrammarCompiler(spec.folder)
        self.rebuilds = RebuildParticipant(self.scheduler, self._resize_ranks, spec.revision)

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    def status(self) -> EngineStatus:
        running, waiting = len(self.scheduler.running), len(self.scheduler.waiting)
        return EngineStatus(self.cache.geometry, self.rebuilds.revision, running, waiting, self.cache.usage())

    def step(self) -> list[RequestOutput]:
        step = self.scheduler.schedule()
        if step is None:
            return []
        self._channel.send(step.batch)
        scores, logits = score_prompts(step, self.runner.run(step.batch))
        return scores + self.scheduler.commit(step, sample(logits, step.sampled, self.runner.kernels))

    def generate(self, requests: Iterable[Request]) -> dict[str, RequestOutput]:
        """Run requests to their ends, and return each one's whole output by its id, which must be its own."""
        for request in requests:
            _check(request, self._spec)
            self.scheduler.add(request, self.grammars.make(request))
        whole: dict[str, RequestOutput] = {}
        while self.busy:
            for output in self.step():
                output.merge_into(whole)
        self.cache.finish_transfers()
        return whole

    def close(self) -> None:
        self.runner.close()

    def _carry(self, transfer: Transfer) -> Future[bool]:
        self._channel.send(transfer)
        return self.runner.carry(transfer)

    def _resize_ranks(self, resize: ResizePlan) -> None:
        self._channel.send(resize)
        if errors := [error for error in (self.runner.resize(resize), *self._channel.receive()) if error]:
            raise AllocationFailed("; ".join(errors))


def _origin(spec: EngineSpec) -> str:
    """What a page's values depend on, apart from its tokens. Another `num_tokens` or device changes none of it."""
    if not spec.host_tier:
        return ""
    files = [(spec.folder / name).stat() for name in weight_files(spec.folder)]
    return repr(([(file.st_ino, file.st_size, file.st_ctime_ns) for file in files], spec.model, spec.dtype))


def _check(request: Request, spec: EngineSpec) -> None:
    """The kernels check no bounds. A server's requests have passed the same tests before they reach the scheduler."""
    longest = min(spec.model.max_length, spec.geometry.full_pages * spec.geometry.page_size)
    if not request.prompt or len(request.prompt) + request.max_tokens > longest:
        raise ValueError(f"request {request.id!r} must have a prompt, and at most {longest} tokens with its reply")
