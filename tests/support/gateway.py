"""The gateway alone, with a stand-in for its one model, which is named `m`."""

from types import SimpleNamespace

from cluster.config import parse
from cluster.errors import ApiError
from cluster.http.application import GatewayApplication
from cluster.http.traffic_view import TrafficView
from cluster.serving.messages import Choice, Delta, Ending, PartKind, ReplyPart, Usage


class Handle:
    """Stands in for a model's deployment. It keeps each request in `generations`, and answers with `items`."""

    def __init__(self):
        self.generations = []
        choice = Choice(index=0, parts=[ReplyPart(PartKind.TEXT, "Hi")], ending=Ending.STOP)
        usage = Usage(prompt_tokens=1, completion_tokens=1)
        self.items = [Delta(replica="g", usage=usage, choices=[choice], last=True)]

    async def connect(self, seconds):
        return True

    async def stream(self, message):
        self.generations.append(message.call.generation)
        for item in self.items:
            yield item


def gateway(handle, **keys):
    """Return the gateway's application over `handle`, with no controller. `keys` are further config keys."""

    async def no_controller(*_):
        raise ApiError(503, "controller_unavailable", "There is none.")

    config = parse({"models": [{"model": "m"}]} | keys)
    controller = SimpleNamespace(call=no_controller)
    return GatewayApplication(config, {"m": handle}, controller, TrafficView(config.gateways, controller)).asgi
