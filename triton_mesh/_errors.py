"""The one error that the API raises, and its warning."""

from collections.abc import Sequence
from enum import StrEnum

from triton_mesh._results import ModelStatus


class ErrorCode(StrEnum):
    INVALID = "invalid"  # A spec or an argument is wrong. Nothing was changed.
    NOT_FOUND = "not_found"
    UNAUTHENTICATED = "unauthenticated"
    PERMISSION_DENIED = "permission_denied"
    CONFLICT = "conflict"  # The model's state or its manager stands in the way.
    UNAVAILABLE = "unavailable"  # The sidecar or etcd is away.
    UNSUPPORTED = "unsupported"  # The server is no sidecar, or too old a one.
    TIMEOUT = "timeout"
    MODEL_FAILED = "model_failed"  # A model failed, is blocked, was rolled back or was deleted.
    INTERNAL = "internal"


class StaleWarning(UserWarning):
    """An answer came from a view that etcd has not confirmed lately, or a mesh with no planner."""


class MeshError(Exception):
    """After a wait, `models` has the last status of each model that was waited for."""

    def __init__(self, code: ErrorCode, message: str, models: Sequence[ModelStatus] = ()) -> None:
        super().__init__(code, message, models)
        self.code, self.message, self.models = code, message, tuple(models)

    def __str__(self) -> str:
        return self.message
