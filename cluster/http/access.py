"""Decides who may call what. Keys come from the environment, and are sent as bearer tokens or in `x-api-key`."""

import hashlib
import hmac
import os
import re
from collections.abc import Collection
from ipaddress import ip_address

from starlette.requests import Request

from cluster.config import ANY_ORIGIN, ClusterConfig
from cluster.errors import ApiError
from cluster.serving.calls import Sender

_FORWARDING_HEADERS = ("forwarded", "x-forwarded-for", "x-forwarded-host", "x-forwarded-proto", "x-real-ip")


class AccessPolicy:
    """Guards inference routes with the API keys and allowed origins, and control routes with the admin key."""

    origins: Collection[str]

    def __init__(self, config: ClusterConfig) -> None:
        self._api_keys = _digests(os.environ.get("MUNTIN_API_KEYS", "").split(","))
        self._admin_key = _digests([os.environ.get("MUNTIN_ADMIN_KEY", "")])
        self.configure(config)

    def configure(self, config: ClusterConfig) -> None:
        """Adopt a new configuration."""
        # Without API keys, no origin is allowed by default: any web page could otherwise load and evict models.
        default_origins = (ANY_ORIGIN,) if self._api_keys else ()
        self.origins = default_origins if config.allowed_origins is None else config.allowed_origins

    def check_inference(self, request: Request) -> str:
        """Admit an inference call, or raise a 401 or 403.

        Return the tenant: a name for the caller's key, which keeps its cached prefixes apart from those of other keys.
        """
        if _is_from_another_origin(request) and not self._allows_origin(request.headers["origin"]):
            raise ApiError(403, "origin_forbidden", "This page may not call; add its origin to allowed_origins.")
        return _require_key(request, self._api_keys).hex() if self._api_keys else ""

    def sender(self, tenant: str, body_bytes: int) -> Sender:
        return Sender(tenant=tenant, body_bytes=body_bytes, has_rivals=len(self._api_keys) > 1)

    def required_keys(self) -> dict[str, bool]:
        """Return which keys the dashboard should ask for."""
        return {"admin_key": bool(self._admin_key), "api_key": bool(self._api_keys)}

    def check_control(self, request: Request) -> None:
        """Admit a control call, or raise a 401 or 403. Without an admin key, only local callers are admitted."""
        if self._admin_key:
            _require_key(request, self._admin_key)
        elif not _is_local(request):
            message = "Without MUNTIN_ADMIN_KEY, control routes answer only direct calls to localhost."
            raise ApiError(403, "control_forbidden", message)

    def _allows_origin(self, origin: str) -> bool:
        return ANY_ORIGIN in self.origins or origin in self.origins


def _digests(keys: list[str]) -> list[bytes]:
    """Hash the keys. Digests have one length, so a comparison's time reveals nothing of a key, not even its length."""
    return [hashlib.sha256(os.fsencode(key.strip())).digest() for key in keys if key.strip()]


def _require_key(request: Request, keys: list[bytes]) -> bytes:
    """Return the digest of the caller's key, or raise a 401 if it is not among `keys`."""
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    bearer_token = token if scheme.lower() == "bearer" else ""
    for given in (bearer_token, request.headers.get("x-api-key", "")):
        digest = hashlib.sha256(given.strip().encode("latin-1")).digest()
        if sum(hmac.compare_digest(digest, key) for key in keys):  # Unlike `any`, this compares with every key.
            return digest
    raise ApiError(401, "invalid_api_key", "Send a valid key as `Authorization: Bearer KEY`.")


def _is_local(request: Request) -> bool:
    """Return whether the call comes straight from this machine.

    The client's address is not enough: Serve believes `X-Forwarded-For` from loopback, and any site's name can be made
    to resolve to this machine.
    """
    if request.client is None or any(name in request.headers for name in _FORWARDING_HEADERS):
        return False
    host = re.sub(r":\d+$", "", request.headers.get("host", "")).strip("[]")
    return _is_loopback(request.client.host) and _is_loopback(host) and not _is_from_another_origin(request)


def _is_from_another_origin(request: Request) -> bool:
    origin = request.headers.get("origin")
    return origin is not None and origin.partition("://")[2] != request.headers.get("host")


def _is_loopback(host: str) -> bool:
    try:
        return ip_address(host.removeprefix("::ffff:")).is_loopback
    except ValueError:
        return host == "localhost"
