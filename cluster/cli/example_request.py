"""The `curl` command that `muntin serve` offers when it is ready."""

import json
import shlex

from cluster.cli.tasks import POOLING_TASKS
from cluster.cli.views import Json


def example_request(url: str, models: list[Json], chat_models: set[str], key_option: str) -> str:
    """Return a request that suits one of `models`, which are reports. One that chats is best, and then a pinned one.

    If no model has been described yet, nothing is known to suit, and the request lists them.
    """
    if not (described := [model for model in models if model["task"]]):
        return f"  curl {shlex.quote(f'{url}/v1/models')}{key_option}"
    model = max(described, key=lambda model: (model["name"] in chat_models, model["pinned"]))
    if pooling := POOLING_TASKS.get(model["task"]):
        route, fields = pooling.route, pooling.example
    elif model["name"] in chat_models:
        route, fields = "/v1/chat/completions", {"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 32}
    else:
        route, fields = "/v1/completions", {"prompt": "Once upon a time", "max_tokens": 32}
    body = json.dumps({"model": model["name"], **fields})
    return f"  curl {shlex.quote(url + route)} -H 'Content-Type: application/json'{key_option} -d {shlex.quote(body)}"
