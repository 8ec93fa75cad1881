"""One listening socket that several of an application's processes on a node hold at once.

Gateways on one node accept from the same socket, so those that are well take the connections of one that has died or
hung. While any process holds it, a client waits in its backlog and is not refused.
"""

import os
import socket
import time
import zlib
from contextlib import suppress
from pathlib import Path
from threading import Thread
from typing import NamedTuple, Self

BACKLOG = 4096
HANDOVER_SECONDS = 1.0
BIND_ATTEMPTS = 10
"""A port may be in use by a process that has just bound it, and is about to offer it."""


class SocketName(NamedTuple):
    """Which socket is meant. Its holders meet in `folder`, each at a Unix socket that only their user may open."""

    app: str
    host: str
    port: int
    folder: Path

    @property
    def prefix(self) -> str:
        """The start of the holders' file names. It is short, because the path of a Unix socket must be."""
        return f"{zlib.crc32(repr((self.app, self.host, self.port)).encode()):08x}."


class SharedSocket:
    """Holds `listening`, and hands a copy of it to each process that asks, until `close`."""

    def __init__(self, name: SocketName, listening: socket.socket) -> None:
        self.name = name
        self.listening = listening
        self._path = name.folder / f"{name.prefix}{os.getpid():x}"
        self._path.unlink(missing_ok=True)
        self._offer = socket.socket(socket.AF_UNIX)
        self._offer.bind(str(self._path))
        self._path.chmod(0o600)
        self._offer.listen()
        Thread(target=self._hand_out, name="shared socket", daemon=True).start()

    @classmethod
    def open(cls, name: SocketName) -> Self:
        """Take the socket from a process that holds it, or else bind it. Raise `OSError` if neither can be done."""
        family = socket.AF_INET6 if ":" in name.host else socket.AF_INET
        for _ in range(BIND_ATTEMPTS):
            try:
                return cls(
                    name, _take(name) or socket.create_server((name.host, name.port), family=family, backlog=BACKLOG)
                )
            except OSError as error:
                cause = error
                time.sleep(0.2)
        raise OSError(f"cannot listen on host {name.host!r}, port {name.port}: {cause}")

    def close(self) -> None:
        self._path.unlink(missing_ok=True)
        with suppress(OSError):
            self._offer.shutdown(socket.SHUT_RDWR)  # This wakes the thread.
        self._offer.close()
        self.listening.close()

    def _hand_out(self) -> None:
        while self._offer.fileno() >= 0:
            with suppress(OSError), self._offer.accept()[0] as taker:
                socket.send_fds(taker, [b"!"], [self.listening.fileno()])


def _take(name: SocketName) -> socket.socket | None:
    """Return the socket from the first holder that answers, or None."""
    for path in name.folder.glob(f"{name.prefix}*"):
        with socket.socket(socket.AF_UNIX) as holder, suppress(OSError):  # The holder has died, or is stopped.
            holder.settimeout(HANDOVER_SECONDS)
            holder.connect(str(path))
            _, descriptors, _, _ = socket.recv_fds(holder, bufsize=1, maxfds=1)
            if descriptors:
                os.set_inheritable(descriptors[0], False)
                return socket.socket(fileno=descriptors[0])
    return None
