"""Explains why a call to the Hugging Face Hub failed, and whether to try it again."""

from collections.abc import Iterator
from contextlib import contextmanager

from huggingface_hub import errors

from cluster.errors import HubUnavailable
from workers.model.description import ModelError


@contextmanager
def explaining_errors(repo: str, revision: str, wanted: str) -> Iterator[None]:
    """Raise any error from inside as a `ModelError` that says what to do. `wanted` names what was being fetched."""
    try:
        yield
    except Exception as error:  # The client passes on the errors of its HTTP library, of Xet and of the disk.
        cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else None
        raise _explain(cause or error, repo=repo, revision=revision, wanted=wanted) from error


def _explain(error: BaseException, repo: str, revision: str, wanted: str) -> ModelError:
    """Return a `ModelError` for a fault that would recur, and `HubUnavailable` for one that is worth retrying."""
    detail = str(error).strip().partition("\n")[0] or type(error).__name__
    match error:
        case errors.HFValidationError():
            return ModelError(f"{repo} is not a folder, nor a valid hub id: {detail}")
        case errors.OfflineModeIsEnabled():
            return ModelError(f"HF_HUB_OFFLINE is set, and the cache has no {wanted} of {repo} at {revision}")
        case errors.GatedRepoError():
            return ModelError(
                f"{repo} is gated: accept its terms on the hub, and set HF_TOKEN to a token of an account with access"
            )
        case errors.RepositoryNotFoundError():
            return ModelError(
                f"{repo} is not a folder, and was not found on the hub. If it is private, set HF_TOKEN to a token "
                "that may read it"
            )
        case errors.RevisionNotFoundError():
            return ModelError(f"{repo} has no revision {revision!r} on the hub; check model_revision")
        case errors.RemoteEntryNotFoundError():
            return ModelError(f"{repo} has no {wanted} at {revision}")
        case errors.HfHubHTTPError() if error.response.status_code in (401, 403):
            return ModelError(f"the hub denies access to {repo}; check HF_TOKEN. It says: {detail}")
        case errors.HfHubHTTPError() if error.response.status_code in (404, 416):
            return ModelError(f"the {wanted} of {repo} was not found on the hub, or is empty: {detail}")
    return HubUnavailable(f"the {wanted} of {repo} could not be downloaded: {detail}")
