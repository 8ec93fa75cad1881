"""Starts Ray and Serve in this process, and deploys a Serve config on them."""

import logging

from cluster.cli.process_signals import Signals
from cluster.serve_file import ServeFile


def deploy(file: ServeFile, signals: Signals) -> None:
    """Start Ray and Serve, and deploy the config. Of Ray's own log, only the warnings and errors are shown."""
    import ray
    from ray import serve
    from ray.serve.schema import ServeDeploySchema

    # The gateway listens itself, which is faster, unless there is something that only Serve's proxy can serve.
    if len(file.document["applications"]) == 1 and not file.document.get("grpc_options"):
        file.document["proxy_location"] = "Disabled"
    schema = ServeDeploySchema.model_validate(file.document)
    print("Starting Ray", flush=True)
    with signals.starting_ray():
        ray.init(address="local", namespace="serve", include_dashboard=False, logging_level=logging.WARNING)
    # `serve run` would do the rest, but cannot be told to log less.
    logging.getLogger("ray.serve").setLevel(logging.WARNING)
    serve.start(
        proxy_location=schema.proxy_location,
        http_options=schema.http_options.model_dump(),
        grpc_options=schema.grpc_options.model_dump(),
        logging_config=schema.logging_config or {"log_level": "WARNING"},
        controller_options=schema.controller_options,
        tracing_config=schema.tracing_config,
    )
    serve.context._get_global_client().deploy_apps(schema)  # type: ignore[union-attr]
