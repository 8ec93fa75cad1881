"""A controller's entry in Ray's key-value store, which outlives the controller's process."""

from ray.experimental import internal_kv

from cluster.identity import NAMESPACE


class ControllerRecord:
    """The bytes that one controller has stored, found by that controller's actor name."""

    def __init__(self, controller: str) -> None:
        self._key = controller.encode()

    def read(self) -> bytes | None:
        return internal_kv._internal_kv_get(self._key, namespace=NAMESPACE)

    def write(self, data: bytes) -> None:
        internal_kv._internal_kv_put(self._key, data, overwrite=True, namespace=NAMESPACE)

    def erase(self) -> None:
        internal_kv._internal_kv_del(self._key, namespace=NAMESPACE)
