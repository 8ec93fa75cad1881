"""The plan channel, which carries rank 0's batches and orders to the other ranks over Unix sockets, without Ray."""

import copy
import os
import secrets
import tempfile
import time
from dataclasses import dataclass, field
from multiprocessing.connection import Client, Connection, Listener, Pipe
from multiprocessing.reduction import recv_handle, send_handle
from typing import Any

from workers.model.sharding import Shard

CONNECT_SECONDS = 120


@dataclass(frozen=True)
class Rendezvous:
    """Where the ranks of one group find each other. The socket's file is removed as soon as all have connected."""

    path: str = field(default_factory=lambda: os.path.join(tempfile.gettempdir(), f"muntin-{secrets.token_hex(8)}"))
    key: bytes = field(default_factory=secrets.token_bytes, repr=False)


class PlanChannel:
    """Connects rank 0 with the others. Messages arrive in order, and a read raises `EOFError` once a peer has gone."""

    def __init__(self, shard: Shard, rendezvous: Rendezvous) -> None:
        self.shard = shard
        self._peers: list[Connection] = []  # on rank 0, the other ranks; on those, rank 0
        if shard.rank:
            self._peers = [_connect(rendezvous)]
        elif shard.tp_size > 1:
            with Listener(rendezvous.path, "AF_UNIX", backlog=shard.tp_size, authkey=rendezvous.key) as listener:
                self._peers = [listener.accept() for _ in range(shard.tp_size - 1)]

    def send(self, message: object) -> None:
        for peer in self._peers:
            peer.send(message)

    def receive(self) -> list[Any]:
        """Wait for one message from each peer."""
        return [peer.recv() for peer in self._peers]

    def share_file(self) -> int:
        """Return a descriptor of one nameless file that all ranks share. Every rank must call this."""
        if self.shard.rank:
            return recv_handle(self._peers[0])
        if hasattr(os, "memfd_create"):
            descriptor = os.memfd_create("muntin")
        else:
            with tempfile.TemporaryFile() as file:
                descriptor = os.dup(file.fileno())
        for peer in self._peers:
            send_handle(peer, descriptor, 0)
        return descriptor

    def sibling(self) -> "PlanChannel":
        """Open a second channel between the same ranks, for another thread. Every rank must call this."""
        sibling = copy.copy(self)
        sibling._peers = []
        for peer in self._peers:
            if self.shard.rank:
                sibling._peers.append(Connection(recv_handle(peer)))
            else:
                ours, theirs = Pipe()
                with theirs:
                    send_handle(peer, theirs.fileno(), 0)
                sibling._peers.append(ours)
        return sibling

    def close(self) -> None:
        for peer in self._peers:
            peer.close()


def _connect(rendezvous: Rendezvous) -> Connection:
    deadline = time.monotonic() + CONNECT_SECONDS
    while True:
        try:
            return Client(rendezvous.path, "AF_UNIX", authkey=rendezvous.key)
        except (FileNotFoundError, ConnectionRefusedError):
            if time.monotonic() > deadline:
                raise TimeoutError(f"rank 0 did not appear within {CONNECT_SECONDS} s") from None
            time.sleep(0.01)
