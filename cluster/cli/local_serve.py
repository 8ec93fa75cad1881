"""Starts Ray and Serve in this process, and deploys a Serve config on them."""

from pathlib import Path

import yaml

from cluster.cli.process_signals import Signals
from cluster.serve_file import ServeFile


def deploy(file: ServeFile, config_copy: Path, signals: Signals) -> None:
    """Start Ray and Serve, and deploy the config from a copy that is written to `config_copy`."""
    import ray
    from ray import serve
    from ray.serve import scripts
    from ray.serve.schema import ServeDeploySchema

    # The gateway listens itself, which is faster, unless there is something that only Serve's proxy can serve.
    if len(file.document["applications"]) == 1 and not file.document.get("grpc_options"):
        file.document["proxy_location"] = "Disabled"
    schema = ServeDeploySchema.model_validate(file.document)
    config_copy.write_text(yaml.safe_dump(file.document))
    print("Starting Ray", flush=True)
    with signals.starting_ray():
        ray.init(address="local", namespace="serve", include_dashboard=False)
    # `serve run` would start Serve itself, but cannot be told to log less.
    serve.start(
        proxy_location=schema.proxy_location,
        http_options=schema.http_options.model_dump(),
        grpc_options=schema.grpc_options.model_dump(),
        logging_config=schema.logging_config or {"log_level": "WARNING"},
        controller_options=schema.controller_options,
        tracing_config=schema.tracing_config,
    )
    scripts.run.main([str(config_copy), "--non-blocking"], standalone_mode=False)
