"""An entry in Ray's key-value store, which outlives the process that wrote it."""

from dataclasses import dataclass

from ray.experimental import internal_kv

from cluster.identity import NAMESPACE


@dataclass(frozen=True)
class ControllerRecord:
    """The bytes under one key. Those whose keys begin with an actor's name are erased when an upgrade ends it."""

    key: str

    @staticmethod
    def keys(prefix: str) -> list[str]:
        return [key.decode() for key in internal_kv._internal_kv_list(prefix.encode(), namespace=NAMESPACE)]

    def read(self) -> bytes | None:
        return internal_kv._internal_kv_get(self.key.encode(), namespace=NAMESPACE)

    def write(self, data: bytes) -> None:
        internal_kv._internal_kv_put(self.key.encode(), data, overwrite=True, namespace=NAMESPACE)

    def erase(self) -> None:
        internal_kv._internal_kv_del(self.key.encode(), namespace=NAMESPACE)
