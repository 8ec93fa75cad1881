"""Decides who may call what. Keys are sent as bearer tokens or in `x-api-key`."""

import asyncio
import hmac
import os
import re
from collections.abc import Collection
from contextlib import ExitStack
from ipaddress import ip_address

from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from cluster.config import ANY_ORIGIN, ClusterConfig
from cluster.errors import ApiError
from cluster.http.keyring import ANYONE, POLL_SECONDS, Caller, Keyring
from cluster.http.traffic import TrafficMonitor
from cluster.key_limits import KeyRefused, OpenRequests
from cluster.keys_file import digest_of
from cluster.serving.calls import Sender

_FORWARDING_HEADERS = ("forwarded", "x-forwarded-for", "x-forwarded-host", "x-forwarded-proto", "x-real-ip")
_SCOPE_KEY = "muntin.until_reply_ends"


class AccessPolicy:
    """Guards inference routes with the API keys and allowed origins, and control routes with the admin key."""

    origins: Collection[str]

    def __init__(self, config: ClusterConfig, monitor: TrafficMonitor) -> None:
        self._monitor = monitor
        self._keyring = Keyring()
        self._open_requests = OpenRequests()
        admin_key = os.environ.get("MUNTIN_ADMIN_KEY", "").strip()
        self._admin_digest = digest_of(os.fsencode(admin_key)) if admin_key else None
        self.configure(config)

    def configure(self, config: ClusterConfig) -> None:
        """Adopt a new configuration."""
        self._keyring.use_file(config.keys_path)
        self._monitor.keys_file_ok = self._keyring.file_is_ok
        self._is_only_gateway = config.gateways == 1
        # Without API keys, no origin is allowed by default: any web page could otherwise load and evict models.
        default_origins = (ANY_ORIGIN,) if self._keyring.is_required else ()
        self.origins = default_origins if config.allowed_origins is None else config.allowed_origins

    async def follow_keys_file(self) -> None:
        """Adopt each change of the keys file, for ever."""
        while True:
            await asyncio.sleep(POLL_SECONDS)
            if self._keyring.has_file:
                await asyncio.to_thread(self._keyring.refresh)
                self._monitor.keys_file_ok = self._keyring.file_is_ok

    def check_inference(self, request: Request) -> Caller:
        """Return who makes an inference call, or raise a 401 or 403."""
        if _is_from_another_origin(request) and not self._allows_origin(request.headers["origin"]):
            raise ApiError(403, "origin_forbidden", "This page may not call; add its origin to allowed_origins.")
        if not self._keyring.is_required:
            return ANYONE
        digests = _sent_digests(request)
        for digest in digests:
            if caller := self._keyring.find(digest):
                return caller
        message = "Send a valid key as `Authorization: Bearer KEY`."
        if self._keyring.lacks_file:
            message += " The server cannot read its keys_file; its log has the cause."
        raise KeyRefused(401, "invalid_api_key", message, reason="unknown" if digests else "missing")

    def admit(self, request: Request) -> Caller:
        """Check a call that gives a model work. It counts against its key's `max_requests` until its reply ends."""
        caller = self.check_inference(request)
        until_reply_ends: ExitStack = request.scope[_SCOPE_KEY]
        until_reply_ends.enter_context(self._open_requests.hold(caller.name, caller.max_requests))
        return caller

    def sender(self, caller: Caller, body_bytes: int) -> Sender:
        return Sender(
            tenant=caller.tenant,
            body_bytes=body_bytes,
            has_rivals=self._keyring.has_rivals,
            key_name=caller.name,
            max_requests=None if self._is_only_gateway else caller.max_requests,
        )

    def required_keys(self) -> dict[str, bool]:
        """Return which keys the dashboard should ask for."""
        return {"admin_key": self._admin_digest is not None, "api_key": self._keyring.is_required}

    def check_control(self, request: Request) -> None:
        """Admit a control call, or raise a 401 or 403. Without an admin key, only local callers are admitted."""
        if self._admin_digest is None:
            if not _is_local(request):
                message = "Without MUNTIN_ADMIN_KEY, control routes answer only direct calls to localhost."
                raise ApiError(403, "control_forbidden", message)
            return
        digests = _sent_digests(request)
        if not any(hmac.compare_digest(digest, self._admin_digest) for digest in digests):
            message = "This route needs the server's MUNTIN_ADMIN_KEY. Send it as `Authorization: Bearer KEY`."
            raise KeyRefused(401, "invalid_api_key", message, reason="admin" if digests else "missing")

    def _allows_origin(self, origin: str) -> bool:
        return ANY_ORIGIN in self.origins or origin in self.origins


class RequestRelease:
    """The middleware that gives back what `AccessPolicy.admit` took, however the request ends."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with ExitStack() as scope[_SCOPE_KEY]:
            await self._app(scope, receive, send)


def _sent_digests(request: Request) -> list[bytes]:
    """Return the digests of the keys that a call brings. Some clients send a placeholder in one of the two headers."""
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    keys = (token if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", ""))
    return [digest_of(key.strip().encode("latin-1")) for key in keys if key.strip()]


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
