"""Reads a model's own `model-settings.json`. A bad file raises `ValueError`."""

import json
import posixpath
import re
from collections.abc import Collection
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, Field

from sidecar.storage.files import leaves_folder

FILE_NAME = "model-settings.json"
OWN_CODE = "model-settings"  # The format of a model that none of the stock runtimes serves.

_STOCK_CLASSES = {
    "SKLearnModel": "sklearn",
    "XGBoostModel": "xgboost",
    "LightGBMModel": "lightgbm",
    "MLflowRuntime": "mlflow",
}
_KSERVES_MOUNT = "/mnt/models"


class _Parameters(BaseModel):
    uri: str | None = None
    environment_tarball: str | None = None
    environment_path: str | None = None


class _Fields(BaseModel):
    name: str = ""
    implementation: str = ""
    max_batch_size: Annotated[int, Field(lt=2**31)] = 0
    parameters: _Parameters | None = None


class Settings(NamedTuple):
    document: dict[str, Any]
    format: str = ""  # It is empty if the file names no implementation.
    uri: str = ""  # The model's path from the folder. It is empty for the folder itself.
    batch: int = 1

    def at(self, uri: str) -> "Settings":
        """Returns the settings for a model that lies at this path."""
        parameters = (self.document.get("parameters") or {}) | {"uri": f"./{uri}"}
        return self._replace(document=self.document | {"parameters": parameters}, uri=uri)

    def encoded(self) -> bytes:
        return json.dumps(self.document, indent=2).encode()


def parsed(content: bytes, names: Collection[str]) -> Settings:
    """`names` lists the files of the folder that the settings are in."""
    document = _document(content)
    said = _Fields.model_validate(document)
    parameters = said.parameters or _Parameters()
    for field in ("environment_tarball", "environment_path"):
        if getattr(parameters, field):
            raise ValueError(
                f"parameters.{field} cannot be used, as a node's models share one Python "
                "environment. Put the packages in the node's image"
            )
    name = _format_of(said.implementation, names)
    settings = Settings(document, name, batch=max(said.max_batch_size, 1))
    if not parameters.uri:
        return settings
    path = _path_of(parameters.uri, names)
    is_as_written = path == posixpath.normpath(parameters.uri)
    return settings._replace(uri=path) if is_as_written else settings.at(path)


def name_in(content: bytes) -> str:
    return _Fields.model_validate(_document(content)).name


def holds(names: Collection[str], path: str) -> bool:
    """Tells whether there is a file or a folder at a path."""
    return path in names or any(name.startswith(f"{path}/") for name in names)


def _document(content: bytes) -> dict[str, Any]:
    try:
        document = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is not JSON: {error}") from None
    if not isinstance(document, dict):
        raise ValueError("it is not a JSON object")
    return document


def _format_of(implementation: str, names: Collection[str]) -> str:
    package, name = implementation.partition(".")[0], implementation.rpartition(".")[2]
    stock = _STOCK_CLASSES.get(name, "")
    is_own = f"{package}.py" in names or holds(names, package)
    if stock and package.endswith(f"_{stock}") and not is_own:
        return stock
    return OWN_CODE if implementation else ""


def _path_of(uri: str, names: Collection[str]) -> str:
    """An absolute path says where the folder once was, so its longest end in the folder counts."""
    path = posixpath.normpath(re.sub(r"\Afile:(//)?", "", uri))
    if re.match(r"[A-Za-z][\w+.-]*:/", path):
        raise ValueError(f"parameters.uri is the remote {uri!r}, and must be a path in the folder")
    if path in (".", _KSERVES_MOUNT):
        return ""
    if not leaves_folder(path):
        return path
    ends = (path[slash.end() :] for slash in re.finditer("/", path) if path.startswith("/"))
    if found := next((end for end in ends if holds(names, end)), ""):
        return found
    raise ValueError(f"parameters.uri is {uri!r}, and must be a path inside the model's folder")
