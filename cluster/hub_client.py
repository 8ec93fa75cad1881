"""Calls the Hugging Face Hub: lists a repository, and downloads its files or only their headers."""

import atexit
import os
import tempfile
import threading
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.pool import ThreadPool
from pathlib import Path
from time import monotonic
from typing import Any, TypeVar

import psutil
from huggingface_hub import (
    HfApi,
    constants,
    errors,
    get_hf_file_metadata,
    get_session,
    hf_hub_download,
    hf_hub_url,
    hf_raise_for_status,
)
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.hf_api import RepoSibling
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]
from huggingface_hub.utils.tqdm import tqdm

from cluster.errors import HubUnavailable
from cluster.hub_errors import explaining_errors
from workers.model import tensor_files
from workers.model.description import ModelError
from workers.model.gguf.checkpoint import Checkpoint, read_header
from workers.model.gguf.header import FileBytes, Header, parse_header
from workers.model.gguf.names import is_gguf_name
from workers.model.tensor_files import LENGTH_BYTES, StoredTensor

T = TypeVar("T")

PARALLEL_FILES = 8

# By default the client reports progress once in 10 MiB, and a slow download would look stalled in between.
constants.DOWNLOAD_CHUNK_SIZE = None  # type: ignore[assignment]

_arrivals = Counter[str]()
"""How often this process has received bytes, by repository."""


@dataclass(frozen=True)
class Blob:
    """What the hub tells of a file's contents."""

    size: int
    etag: str  # the cache names the file, and its partial downloads, after it


Listing = dict[str, Blob | None]
"""A repository's files, by name."""


@dataclass(frozen=True)
class Snapshot:
    """One commit of a repository, and its folder in this node's cache."""

    repo: str
    commit: str

    @classmethod
    def at(cls, repo: str, revision: str) -> "Snapshot":
        """Pin a revision, by downloading its `config.json` if it has one. If the hub gives no answer, the cache may."""
        if (cached := cls._cached(repo, revision)) and not (cached.path / "config.json").is_file():
            return cls.without_download(repo, revision)  # In an outage, the client would retry for a file in vain.
        try:
            with explaining_errors(repo, revision, wanted="config.json"):
                config = hf_hub_download(repo, "config.json", revision=revision, tqdm_class=_progress_bar_class(repo))
        except ModelError:
            with suppress(ModelError):
                return cls.without_download(repo, revision)
            raise
        return cls(repo, Path(config).parent.name)

    @classmethod
    def without_download(cls, repo: str, revision: str) -> "Snapshot":
        """Pin a revision by asking the hub for its commit, and note that in the cache, for when it gives no answer."""
        try:
            with explaining_errors(repo, revision, wanted="list of files"):
                info = HfApi().model_info(repo, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        except ModelError:
            if snapshot := cls._cached(repo, revision):
                return snapshot
            raise
        snapshot = cls(repo, info.sha or revision)
        with suppress(OSError):  # The cache may be read-only.
            snapshot.path.mkdir(parents=True, exist_ok=True)
            if snapshot != cls._cached(repo, revision):
                _write_whole(_cache_folder(repo) / "refs" / revision, snapshot.commit.encode())
        return snapshot

    @classmethod
    def _cached(cls, repo: str, revision: str) -> "Snapshot | None":
        with suppress(OSError, errors.HFValidationError):
            reference = _cache_folder(repo) / "refs" / revision
            snapshot = cls(repo, reference.read_text().strip() if reference.is_file() else revision)
            if snapshot.commit and snapshot.path.is_dir():
                return snapshot
        return None

    @property
    def path(self) -> Path:
        return _cache_folder(self.repo) / "snapshots" / self.commit

    @property
    def name(self) -> str:
        """The name by which a message about a missing file refers to this snapshot."""
        return f"the cached copy of {self.repo} (HF_HUB_OFFLINE is set)" if constants.HF_HUB_OFFLINE else self.repo

    def list_files(self) -> Listing:
        """List all the repository's files. In offline mode, only those in the cache count."""
        if constants.HF_HUB_OFFLINE:
            return self.cached_files()
        with explaining_errors(self.repo, self.commit, wanted="list of files"):
            info = HfApi().model_info(
                self.repo, revision=self.commit, timeout=constants.HF_HUB_ETAG_TIMEOUT, files_metadata=True
            )
        return {file.rfilename: _blob_of(file) for file in info.siblings or ()}

    def cached_files(self) -> Listing:
        return {file.relative_to(self.path).as_posix(): None for file in self.path.rglob("*") if file.is_file()}

    def look_up(self, name: str) -> Blob | None:
        """Ask about one file, since a mirror's listing may give only names. Return None if that fails too."""
        if (self.path / name).is_file():
            return Blob(size=(self.path / name).stat().st_size, etag=(self.path / name).resolve().name)
        with suppress(ModelError), explaining_errors(self.repo, self.commit, wanted=name):
            file = get_hf_file_metadata(hf_hub_url(self.repo, name, revision=self.commit))
            if file.etag and file.size is not None:
                return Blob(size=file.size, etag=file.etag)
        return None

    def bytes_here(self, name: str, blob: Blob) -> int:
        """Return how much of a file this node has, whichever process is downloading it."""
        if (self.path / name).is_file():
            return blob.size
        written = 0
        for file in (_cache_folder(self.repo) / "blobs").glob(f"{blob.etag}*"):
            with suppress(OSError):  # It has just been completed, and renamed.
                written = max(written, file.stat().st_size)
        return min(written, blob.size)

    def download(self, names: Iterable[str]) -> Path:
        """Bring the named files into the cache. The hub is not asked about those that are there."""
        if missing := [name for name in names if not (self.path / name).is_file()]:
            _in_parallel(self._download, missing)
        return self.path

    def read_headers(self, names: Iterable[str]) -> list[StoredTensor]:
        """List the tensors of the named safetensors files, without downloading their weights."""
        headers = _in_parallel(self._read_header, names)
        return [tensor for header in headers for tensor in header]

    def read_gguf(self, names: Iterable[str]) -> Checkpoint:
        """Read and check the headers of a GGUF model's files, without downloading their weights."""
        return Checkpoint.of(_in_parallel(self._read_gguf_header, names))

    def download_start(self, name: str, length: int) -> Path:
        """Return a local file that begins as the named one: that file if it is here, or else a copy of its start."""
        if (self.path / name).is_file():
            return self.path / name
        copy = _cache_folder(self.repo) / ".headers" / self.commit / name
        if not (copy.is_file() and copy.stat().st_size == length):
            start, _ = self._read_range(name, range(length))
            with explaining_errors(self.repo, self.commit, wanted=name):
                _write_whole(copy, start)
        return copy

    def _read_gguf_header(self, name: str) -> Header:
        if (self.path / name).is_file():
            return read_header(self.path / name)

        def read(span: range) -> bytes:
            return self._read_range(name, span)[0] if span else b""

        _, size = self._read_range(name, range(1))
        return parse_header(FileBytes(path=Path(self.repo, name), size=size, read=read))

    def _download(self, name: str) -> None:
        with explaining_errors(self.repo, self.commit, wanted=name):
            hf_hub_download(self.repo, name, revision=self.commit, tqdm_class=_progress_bar_class(self.repo))

    def _read_header(self, name: str) -> list[StoredTensor]:
        display_path = Path(self.repo, name)
        prefix, size = self._read_range(name, range(LENGTH_BYTES))
        length = int.from_bytes(prefix, "little")
        if not 0 < length <= min(size - LENGTH_BYTES, constants.SAFETENSORS_MAX_HEADER_LENGTH):
            raise tensor_files.damaged(display_path, f"it has {size:,} bytes, and a header of {length:,}")
        header, _ = self._read_range(name, range(LENGTH_BYTES, LENGTH_BYTES + length))
        return tensor_files.parse_header(display_path, header, size)

    def _read_range(self, name: str, span: range) -> tuple[bytes, int]:
        """Return some of a file's bytes, and the size of the whole file."""
        url = hf_hub_url(self.repo, name, revision=self.commit)
        headers = build_hf_headers() | {"Range": f"bytes={span.start}-{span.stop - 1}"}
        with (
            explaining_errors(self.repo, self.commit, wanted=name),
            get_session().stream("GET", url, headers=headers, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT) as response,
        ):
            hf_raise_for_status(response)
            if "Content-Range" not in response.headers:
                raise OSError("the hub would send the whole file, where only its header was asked for")
            _arrivals[self.repo] += 1
            data = response.read()
            file_size = int(response.headers["Content-Range"].rpartition("/")[2])
            return data, file_size


def split_tag(location: str) -> tuple[str, str | None]:
    """Split a location such as `maker/model:Q4_K_M` into a hub id or folder, and its tag if it has one."""
    base, _, tag = location.rpartition(":")
    return (base, tag) if base and tag and not os.path.exists(location) else (location, None)


def is_meant_as_path(location: str) -> bool:
    names_local_gguf = is_gguf_name(location) and os.path.isdir(Path(location).parent)
    return os.path.isfile(location) or location.startswith(("/", ".")) or names_local_gguf


def from_listing(snapshot: Snapshot, choose: Callable[[Listing], T]) -> T:
    """Apply `choose` to a repository's files, or to those in the cache if the hub gives no answer."""
    try:
        files = snapshot.list_files()
    except ModelError:
        # Weights are fetched last, so a cache that has them has all that is needed, and serves without the hub.
        with suppress(ModelError):
            return choose(snapshot.cached_files())
        raise
    return choose(files)


def unless_stalled(location: str, seconds: float, work: Callable[[], T], drafter: str | None = None) -> T:
    """Run `work` on a model's files for as long as some of them keep arriving, and give up after `seconds` without.

    Files of its `drafter` count too. Work that is given up is left to end by itself, on a thread that does not hold up
    the process's exit.
    """
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="model files", daemon=True).start()
    locations = [each for each in (location, drafter) if each]
    repos = [split_tag(each)[0] for each in locations]
    progress = list(map(_progress, repos))
    moved_at = monotonic()
    while not wait([outcome], timeout=min(1.0, seconds / 4)).done:
        latest = list(map(_progress, repos))
        if latest != progress:
            progress = latest
            moved_at = monotonic()
        elif monotonic() - moved_at > seconds:
            names = " or ".join(locations)
            raise HubUnavailable(f"its files stalled: nothing of {names} arrived for load_timeout, {seconds:g} s")
    return outcome.result()


def _progress(repo: str) -> tuple[int, int]:
    """Return figures that change while a repository arrives: here, or in a process whose download this one awaits."""
    cached_bytes = 0
    with suppress(OSError, errors.HFValidationError):  # nothing is cached yet, or the model is a folder
        cached_bytes = sum(blob.stat().st_size for blob in (_cache_folder(repo) / "blobs").iterdir())
    return _arrivals[repo], cached_bytes


def _progress_bar_class(repo: str) -> type[tqdm]:
    """Return a progress bar for the hub's client that also counts each arrival of bytes."""

    class ProgressBar(tqdm):
        def update(self, n: float | None = 1) -> Any:
            _arrivals[repo] += 1
            return super().update(n)

    return ProgressBar


def _blob_of(file: RepoSibling) -> Blob | None:
    etag = file.lfs.sha256 if file.lfs else file.blob_id
    return Blob(size=file.size, etag=etag) if etag and file.size is not None else None


def _write_whole(file: Path, contents: bytes) -> None:
    """Write a file so that another process sees all of it or none."""
    file.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=file.parent) as scratch:
        written = Path(scratch, file.name)
        written.write_bytes(contents)
        written.replace(file)


def _in_parallel(work: Callable[[str], T], names: Iterable[str]) -> list[T]:
    with ThreadPool(PARALLEL_FILES) as pool:  # unlike an executor's, its threads do not hold up the process's exit
        return pool.map(work, names, chunksize=1)


@atexit.register
def _discard_partial_files() -> None:
    """Remove what this process leaves half downloaded. The client never resumes such a file."""
    if _arrivals:
        for file in psutil.Process().open_files():
            if file.path.endswith(".incomplete"):
                Path(file.path).unlink(missing_ok=True)


def _cache_folder(repo: str) -> Path:
    return Path(constants.HF_HUB_CACHE).absolute() / repo_folder_name(repo_id=repo, repo_type="model")
