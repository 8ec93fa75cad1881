"""The environment for a Ray that runs on this machine alone and talks to nothing beyond it."""

import os
import secrets
from collections.abc import Mapping
from pathlib import Path

from cluster import user_home

IMPORT_TIME = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",  # a head may otherwise report that statistics are off
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite the name, on every system: the node's address is loopback
    "RAY_SERVE_ENABLE_HA_PROXY": "0",  # it would listen on every interface
    "RAY_AUTH_MODE": "token",  # it is all that guards the port which each Serve replica opens on every interface
    "RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS": "1",  # Serve would otherwise wait an hour for a hung replica's streams
    # With one event loop in each of Serve's processes, its health check shows whether that loop runs.
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    # Serve would warn of each replica that takes over 0.1 s to answer while it starts.
    "RAY_SERVE_QUEUE_LENGTH_RESPONSE_DEADLINE_S": "5",
    "RAY_DEDUP_LOGS": "0",
    "RAY_worker_niceness": "0",
}
"""The part of `environment` that must be set before Ray or the hub's client is imported."""

THRIFTY = {
    "RAY_enable_metrics_collection": "0",
    "METRICS_RECORD_INTERVAL_S": "3600",
    "REPORTER_UPDATE_INTERVAL_MS": "3600000",
    "RAY_raylet_report_resources_period_milliseconds": "500",
    "RAY_LOG_MONITOR_MANY_FILES_THRESHOLD": "0",  # it then looks for new log files twice a second, not ten times
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "3600000",
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.5",
}
"""Turns down Ray's self-monitoring where nobody reads its dashboard. It would take a tenth of a core."""


def environment(private_home: Path, present: Mapping[str, str] = os.environ) -> dict[str, str]:
    """Return the variables to set before Ray starts. `private_home` is an empty folder that outlasts that Ray.

    Even with usage statistics off, Ray's head asks the cloud metadata addresses where it is running, unless it finds a
    launcher's config in the home folder. So Ray gets a home of its own with an empty one, and other variables point
    to the caches and packages in the real home.
    """
    (private_home / "ray_bootstrap_config.yaml").write_text("{}\n")
    cache = Path(present.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    variables = IMPORT_TIME | {
        "HOME": str(private_home),
        user_home.VARIABLE: str(Path.home()),
        "XDG_CACHE_HOME": str(cache),
        "HF_HOME": os.path.expanduser(present.get("HF_HOME") or cache / "huggingface"),
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "PYTHONUSERBASE": present.get("PYTHONUSERBASE") or str(Path.home() / ".local"),
        # Serve's controller would warn that it calls a deprecated part of Ray. A later filter overrides this one.
        "PYTHONWARNINGS": f"ignore::DeprecationWarning,{present.get('PYTHONWARNINGS', '')}".rstrip(","),
        "TRANSFORMERS_NO_ADVISORY_WARNINGS": "1",
    }
    if weight_cache := present.get("MUNTIN_WEIGHT_CACHE_DIR"):
        variables["MUNTIN_WEIGHT_CACHE_DIR"] = str(Path(weight_cache).expanduser().absolute())
    if "RAY_AUTH_TOKEN" not in present and "RAY_AUTH_TOKEN_PATH" not in present:
        variables["RAY_AUTH_TOKEN_PATH"] = str(_token_file(private_home))
    return variables


def _token_file(private_home: Path) -> Path:
    """Return the file with Ray's auth token, creating it if need be.

    It is in the real home if that can be written, since `serve status` and `ray status` in another shell look there.
    """
    for home in (Path.home(), private_home):
        file = home / ".ray" / "auth_token"
        try:
            if not file.exists():
                file.parent.mkdir(exist_ok=True)
                file.touch(mode=0o600)
                file.write_text(secrets.token_hex(32))
        except OSError:
            continue
        break
    return file
