"""The gateway alone, with a stand-in for its one model, which is named `m`."""

from types import SimpleNamespace

from cluster.config import parse
from cluster.errors import ApiError
from cluster.http.gateway import application
from cluster.http.models import Models
from cluster.serving.messages import Choice, Delta, Ending, Kind, Part, Usage


class Handle:
    """Stands in for a model's deployment, and answers with `items`."""

    def __init__(self):
        self.generations = []
        self.items = [Delta("g", 0.0, Usage(1, 0, 1), [Choice(0, [Part(Kind.TEXT, "Hi")], ending=Ending.STOP)], True)]

    def options(self, **_):
        return self

    async def remote(self, generation):
        self.generations.append(generation)
        for item in self.items:
            yield item


def gateway(handle, **keys):
    async def no_controller(*_):
        raise ApiError(503, "controller_unavailable", "There is none.")

    config = parse({"models": [{"model": "m"}]} | keys)
    return application(Models(config, {"m": handle}), SimpleNamespace(call=no_controller), config.allowed_origins)
