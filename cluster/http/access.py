"""Who may call what. Keys come from the environment and travel as bearer tokens, or in `x-api-key`."""

import hashlib
import hmac
import os
import re
from collections.abc import Collection
from ipaddress import ip_address

from starlette.requests import Request

from cluster.config import ANY_ORIGIN
from cluster.errors import ApiError

_FORWARDING_HEADERS = ("forwarded", "x-forwarded-for", "x-forwarded-host", "x-forwarded-proto", "x-real-ip")


class Access:
    def __init__(self, allowed_origins: Collection[str] | None = None) -> None:
        self._api_keys = _digests(os.environ.get("MUNTIN_API_KEYS", "").split(","))
        self._admin_key = _digests([os.environ.get("MUNTIN_ADMIN_KEY", "")])
        by_default = (ANY_ORIGIN,) if self._api_keys else ()  # without a key, any page could load and evict models
        self.origins = by_default if allowed_origins is None else allowed_origins

    def tenant(self, request: Request) -> str:
        """Admit an inference call. Returns a name for its key, under which its prefixes are cached."""
        if _is_from_another_origin(request) and not {ANY_ORIGIN, request.headers["origin"]} & set(self.origins):
            raise ApiError(403, "origin_forbidden", "This page may not call; add its origin to allowed_origins.")
        return _require(request, self._api_keys).hex() if self._api_keys else ""

    def needs(self) -> dict[str, bool]:
        """Which keys the dashboard should ask for."""
        return {"admin_key": bool(self._admin_key), "api_key": bool(self._api_keys)}

    def check_control(self, request: Request) -> None:
        if self._admin_key:
            _require(request, self._admin_key)
        elif not _is_local(request):
            message = "Without MUNTIN_ADMIN_KEY, control routes answer only direct calls to localhost."
            raise ApiError(403, "control_forbidden", message)


def _digests(keys: list[str]) -> list[bytes]:
    """Digests have one length, so the time that a comparison takes tells nothing of a key, not even its length."""
    return [hashlib.sha256(os.fsencode(key.strip())).digest() for key in keys if key.strip()]


def _require(request: Request, keys: list[bytes]) -> bytes:
    """The digest of the caller's key."""
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    for given in (token if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", "")):
        digest = hashlib.sha256(given.strip().encode("latin-1")).digest()
        if sum(hmac.compare_digest(digest, key) for key in keys):
            return digest
    raise ApiError(401, "invalid_api_key", "Send a valid key as `Authorization: Bearer KEY`.")


def _is_local(request: Request) -> bool:
    """Serve believes `X-Forwarded-For` from loopback, and any site's name can be made to resolve to this machine."""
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
