"""Lists the files on this node that the sidecar can read but no model may be given."""

import os
import posixpath
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from sidecar.base.model_dir import COPY_OR_STEP, OWN_FOLDER

Identity = tuple[int, int]  # A file's device and inode, which all of its names share.

# Variables that name a file or a folder of credentials, for obstore or for the clouds' own tools.
_VARIABLES = (
    "AWS_CONFIG_FILE",
    "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE",
    "AWS_SHARED_CREDENTIALS_FILE",
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AZURE_CLIENT_CERTIFICATE_PATH",
    "AZURE_CONFIG_DIR",
    "AZURE_FEDERATED_TOKEN_FILE",
    "CLOUDSDK_CONFIG",
    "CREDENTIALS_DIRECTORY",  # systemd sets this one.
    "DOCKER_CONFIG",
    "GOOGLE_APPLICATION_CREDENTIALS",
    "GOOGLE_SERVICE_ACCOUNT",
    "GOOGLE_SERVICE_ACCOUNT_PATH",
    "HF_TOKEN_PATH",
    "KUBECONFIG",
    "SERVICE_ACCOUNT",
)
_PROCESSES = Path("/proc")  # It shows the sidecar's environment, with its tokens and passwords.
_USUAL_PLACES = (
    "/run/secrets",
    "/var/run/secrets",
    "~/.aws",
    "~/.azure",
    "~/.config/gcloud",
    "~/.docker",
    "~/.kube",
    "~/.mlflow/credentials",
    "~/.netrc",
    "~/.ssh",
)


@dataclass(frozen=True, slots=True)
class Secrets:
    """The secrets that the sidecar's settings name. The clouds' usual places count as well."""

    paths: tuple[Path, ...] = ()  # Files, and folders with everything below them.
    key_folders: tuple[Path, ...] = ()  # Folders whose files are keys. Subfolders are not read.
    model_dir: Path | None = None  # Only what the mesh itself has put there is secret.


class Whereabouts:
    """The real paths and inodes of the secrets at one moment. The constructor blocks."""

    def __init__(self, secrets: Secrets) -> None:
        self._model_dir = os.path.realpath(secrets.model_dir) if secrets.model_dir else ""
        own = [Path(self._model_dir, OWN_FOLDER)] if self._model_dir else []
        whole = (*secrets.paths, *_credentials_of_clients())
        # A file in one of these folders may be a link, and then what it leads to is the secret.
        keys = [key for folder in (*whole, *secrets.key_folders) for key in _keys_in(folder)]
        every = (*whole, *keys, *own, _PROCESSES)
        self._tops = tuple(f"{_with_its_volume(os.path.realpath(path))}/" for path in every)
        self._key_folders = {os.path.realpath(folder) for folder in secrets.key_folders}
        self.identities: set[Identity] = set()
        for path in every:
            with suppress(OSError):
                self.identities.add(identity_of(path.stat()))

    def include(self, real: str) -> bool:
        """Tells whether a path without links is a secret, or lies inside one."""
        if f"{real}/".startswith(self._tops) or real in self._key_folders:
            return True
        if not (self._model_dir and real.startswith(f"{self._model_dir}/")):
            return False
        top = real.removeprefix(f"{self._model_dir}/").partition("/")[0]
        helper = Path(self._model_dir, OWN_FOLDER, "helpers", top)
        return COPY_OR_STEP.fullmatch(top) is not None or helper.exists()


def identity_of(status: os.stat_result) -> Identity:
    return status.st_dev, status.st_ino


def _keys_in(folder: Path) -> list[Path]:
    with suppress(OSError):
        return [path for path in folder.iterdir() if path.name == "..data" or path.is_file()]
    return []


def _with_its_volume(real: str) -> str:
    """Widens a path to its Kubernetes volume, whose files move to a new `..<date>` on renewal."""
    return real.partition("/..")[0] or real


def _credentials_of_clients() -> Iterator[Path]:
    named = [path for name in _VARIABLES for path in os.environ.get(name, "").split(os.pathsep)]
    hub_folders = (
        "~/.cache/huggingface",
        "$XDG_CACHE_HOME/huggingface",
        "$HF_HOME",
        posixpath.dirname(os.environ.get("HF_TOKEN_PATH", "")) or "$HF_HOME",
    )
    named += [f"{folder}/{name}" for folder in hub_folders for name in ("token", "stored_tokens")]
    for path in filter(None, (*named, *_USUAL_PLACES)):
        # `Path.expanduser` would raise for a user who has no home, as in many containers.
        yield Path(posixpath.expanduser(posixpath.expandvars(path)))
