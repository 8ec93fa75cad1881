"""The gateway alone, with a stand-in for its one model, which is named `m`."""

from types import SimpleNamespace

from cluster.config import parse
from cluster.errors import ApiError
from cluster.http.gateway import create_app
from cluster.http.models import ModelHandles
from cluster.serving.messages import Choice, Delta, Ending, PartKind, ReplyPart, Usage


class Handle:
    """Stands in for a model's deployment. It keeps each request in `generations`, and answers with `items`."""

    def __init__(self):
        self.generations = []
        choice = Choice(index=0, parts=[ReplyPart(PartKind.TEXT, "Hi")], ending=Ending.STOP)
        usage = Usage(prompt_tokens=1, completion_tokens=1)
        self.items = [Delta(replica="g", first_token_at=0.0, usage=usage, choices=[choice], last=True)]

    def options(self, **_):
        return self

    async def remote(self, generation):
        self.generations.append(generation)
        for item in self.items:
            yield item


def gateway(handle, **keys):
    """Return the gateway's application over `handle`, with no controller. `keys` are further config keys."""

    async def no_controller(*_):
        raise ApiError(503, "controller_unavailable", "There is none.")

    config = parse({"models": [{"model": "m"}]} | keys)
    models = ModelHandles(config, {"m": handle})
    controller = SimpleNamespace(call=no_controller)
    return create_app(models, controller, config.allowed_origins)
