"""What the load generator sends."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from benchmarks.client import Timing, tokens


@dataclass(frozen=True)
class Workload:
    """Clients that start together, each of which sends its requests one after another. Lengths are in tokens."""

    clients: int
    prompt: int
    reply: int
    requests: int = 1  # of each client
    # With a prefix, the clients hold conversations: all begin with it, and each request adds `prompt` to the last.
    prefix: int = 0
    sampling: dict[str, float] = field(default_factory=dict)

    def prompts(self) -> list[list[list[int]]]:
        """Draw fresh prompts for each client."""
        if not self.prefix:
            return [[tokens(self.prompt) for _ in range(self.requests)] for _ in range(self.clients)]
        prefix = tokens(self.prefix)
        histories = [tokens(self.requests * self.prompt) for _ in range(self.clients)]
        ends = [self.prompt * (turn + 1) for turn in range(self.requests)]
        return [[prefix + history[:end] for end in ends] for history in histories]

    def send(self, ask: Callable[..., Timing]) -> list[Timing]:
        """Run the clients, given a function that makes one request. Return all their timings."""

        def client(prompts: list[list[int]]) -> list[Timing]:
            return [ask(prompt, self.reply, **self.sampling) for prompt in prompts]

        with ThreadPoolExecutor(self.clients) as pool:
            return [timing for timings in pool.map(client, self.prompts()) for timing in timings]

    @property
    def counted_tokens(self) -> int:
        """The tokens by which its speed is given: those of the replies, or of the prompts if it only prefills."""
        return self.clients * self.requests * (self.reply if self.reply > 1 else self.prompt)


STANDARD = {
    "solo": Workload(clients=1, prompt=32, reply=128),
    "batch": Workload(clients=16, prompt=128, reply=128),
    "sampled": Workload(clients=16, prompt=128, reply=128, sampling={"temperature": 0.8, "top_p": 0.95}),
    "prefill": Workload(clients=1, prompt=1536, reply=1),
    "agents": Workload(clients=8, prompt=64, reply=32, requests=4, prefix=1024),
}
