"""The names under which one application's detached actors and records are found."""

import hashlib
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import cluster
import kvcache
import workers

NAMESPACE = "muntin"

ON_THE_HEAD = {"node:__internal_head__": 0.0001}
"""Places an actor on the head node, where it survives to resume a lost node's streams.

The controller, the model deployments and a lone gateway run there. Several gateways are spread over the nodes.
"""

ON_DEMAND = "on-demand"
"""The deployment that the unpinned models share, so that an idle model costs no process and starts none.

It also takes the models that come while the application runs.
"""


def deployment_name(model: str, pinned: bool) -> str:
    """Return the name of a model's Serve deployment, which Serve can put in file names and metric labels.

    The hash keeps apart models whose names differ only in punctuation.
    """
    if not pinned:
        return ON_DEMAND
    readable = re.sub("[^A-Za-z0-9.]+", "-", model)[-48:].strip("-")
    digest = hashlib.sha256(model.encode()).hexdigest()[:6]
    return f"{readable}-{digest}"


@cache
def code_version() -> str:
    """Return a hash of Muntin's source. Actors exchange pickles, so only those with the same source may talk."""
    files: list[Path] = []
    for package in (cluster, kvcache, workers):
        files += Path(package.__path__[0]).rglob("*.py")
    source = b"".join(file.read_bytes() for file in sorted(files))
    return hashlib.sha256(source).hexdigest()[:12]


@dataclass(frozen=True)
class ActorNames:
    """Names the actors of one Serve application at one code version."""

    app: str
    version: str

    @property
    def controller(self) -> str:
        return f"{self.app}|{self.version}|controller"

    @property
    def record(self) -> str:
        """The start of the keys of the controller's record. It holds no version, so the record outlives an upgrade."""
        return f"{self.app}|record"

    def agent(self, node: str, devices: object) -> str:
        return f"{self.app}|{self.version}|agent|{node}|{devices}"

    def is_superseded(self, actor: str) -> bool:
        """Return whether `actor` names an actor of this application that runs another version of the code."""
        return actor.startswith(f"{self.app}|") and not actor.startswith(f"{self.app}|{self.version}|")
