"""Reads storage keys, which are the JSON files of ModelMesh's `storage-config` secret."""

import json
import posixpath
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from mesh.sources import PINNED_SCHEMES, SCHEME_BY_KEY_TYPE, WEB_SCHEMES, Location, azure_account
from sidecar.storage.errors import SourceError
from sidecar.storage.sources.logins import for_repository, login_of

Key = dict[str, Any]

_SERVER = re.compile(r"https?://[^/?#@\s]+(/[^?#@\s]*)?")
_PUBLIC_FIELDS = ("type", "bucket", "default_bucket", "container", "region", "account_name")
_ADDRESS_FIELDS = ("endpoint_url", "url", "token_url", "artifacts_key")


def read_key(config_dir: Path | None, name: str) -> Key:
    if config_dir is None:
        raise SourceError(
            f"the storage key {name} cannot be looked up. Start the node with --storage-config."
        )
    try:
        key = json.loads((config_dir / name).read_bytes())
    except OSError as error:
        raise SourceError(
            f"the storage key {name} cannot be read from {config_dir}: "
            f"{error.strerror}. Add it to the storage secret."
        ) from None
    except ValueError as error:
        line = f" (line {error.lineno})" if isinstance(error, json.JSONDecodeError) else ""
        raise SourceError(f"the storage key {name} is not JSON{line}. Correct it.") from None
    if not isinstance(key, dict) or str(key.get("type", "s3")) not in SCHEME_BY_KEY_TYPE:
        raise SourceError(
            f"the storage key {name} is of no known type. "
            "Make it a JSON object whose type is s3, gcs, azure, http, hf, oci, mlflow or pvc."
        )
    if "auths" in key:  # It is a Docker config.
        key.setdefault("type", "oci")
    # A value that went through `echo | base64` ends in a line break.
    key = {field: v.strip() if isinstance(v, str) else v for field, v in key.items()}
    if isinstance(headers := key.get("headers"), dict):
        key["headers"] = {
            name: ", ".join(map(str, v)) if isinstance(v, list) else v
            for name, v in headers.items()
        }
    return {field: value for field, value in key.items() if value not in ("", None)}


def default_key(config_dir: Path | None, location: Location) -> str:
    """Returns the key for a source that names none, such as `default_s3`, if that file exists."""
    is_web = location.scheme in WEB_SCHEMES
    for kind, scheme in SCHEME_BY_KEY_TYPE.items():
        name, fits = f"default_{kind}", scheme == ("https" if is_web else location.scheme)
        if fits and config_dir and (config_dir / name).exists():
            # A key's login must not go to whichever server a model file names.
            if not (is_web or scheme == "oci") or _is_for(read_key(config_dir, name), location):
                return name
    return ""


def claim_of(config_dir: Path | None, name: str) -> str:
    """Returns the volume claim that a key of type pvc names, or "" for a key of another type."""
    key = read_key(config_dir, name)
    if key.get("type") != "pvc":
        return ""
    if not re.fullmatch(r"[a-z0-9][a-z0-9.-]*", claim := str(key.get("name", ""))):
        raise SourceError(f"the storage key {name} names no claim. Give the claim's name as name.")
    return claim


def for_azure_account(config_dir: Path | None, account: str) -> tuple[str, Key]:
    """Returns the name and the settings of the key for an Azure address that comes without one.

    As in ModelMesh, that is `default_azure` with the address's account, or else no credentials.
    Unlike there, a key that opens only another account is not used: it would read other files.
    """
    endpoint = f"https://{account}.blob.core.windows.net"
    addressed = {"type": "azure", "account_name": account, "endpoint_url": endpoint}
    if name := default_key(config_dir, Location("az", "", "")):
        key = read_key(config_dir, name)
        fields = connection_fields(key)
        in_endpoint = azure_account(f"{fields.get('BlobEndpoint')}/container")
        own = fields.get("AccountName") or in_endpoint or key.get("account_name")
        if own == account:
            return name, key | {"account_name": account}
        if not (own and (fields or "account_key" in key)):
            return name, key | addressed
    return "", addressed | {"anonymous": True}


def under_key(location: Location, name: str, key: Key) -> Location:
    """Completes a location with the bucket or the base URL that the key gives."""
    kind = key.get("type", "s3")
    scheme = SCHEME_BY_KEY_TYPE[kind]
    if location.scheme and location.scheme not in (WEB_SCHEMES if scheme == "https" else [scheme]):
        raise SourceError(
            f"the storage key {name} is of type {kind}, but the source is "
            f"{_start_of(location.scheme)}. "
            "Use a key of the source's type."
        )
    if scheme in PINNED_SCHEMES:
        if not location.scheme:
            raise SourceError(
                f"the storage key {name} is for {_start_of(scheme)}. "
                "Write the source as such a URL."
            )
        if scheme == "oci" and not _is_for(key, location):
            raise SourceError(
                f"the storage key {name} is not for {location.unpinned}, and is not sent there. "
                "Use a key whose url, or one of whose auths, names that registry."
            )
        if scheme == "models" and not _SERVER.fullmatch(str(key.get("url"))):
            raise SourceError(
                f"the storage key {name} has no usable url. Give MLflow's as https://host, "
                "with any credentials in username and password, or in token."
            )
        return location
    if scheme not in WEB_SCHEMES:
        bucket = location.host or key.get("bucket") or key.get("default_bucket")
        if not (bucket := bucket or key.get("container")):
            raise SourceError(
                f"the storage key {name} names no bucket. "
                f"Add one to it, or write the source as {scheme}://bucket/{location.path}."
            )
        return Location(scheme, str(bucket), location.path)
    base = urlsplit(str(key.get("url", "")))
    if "@" in base.netloc or (not location.scheme and base.scheme not in WEB_SCHEMES):
        raise SourceError(
            f"the storage key {name} has no usable url. "
            "Give one as https://host/path, with any credentials under headers."
        )
    if not location.scheme:
        if ".." in unquote(location.path).split("/"):  # The server would decode it.
            raise SourceError(
                f"{location.path} climbs out of the url of the storage key {name}. "
                "Write it without '..'."
            )
        path = posixpath.join(unquote(base.path), location.path).strip("/")
        below = location.path.replace("?", "%3F").replace("#", "%23")
        written = posixpath.join(base.path, below).removeprefix("/")
        return Location(base.scheme, base.netloc, path, base.query, written)
    if base.netloc and not _is_for(key, location):
        raise SourceError(
            f"the storage key {name} is for {base.scheme}://{base.netloc}, and is not sent to "
            f"{location.scheme}://{location.host}. Use a key for that server."
        )
    return location


def _start_of(scheme: str) -> str:
    return "models:/" if scheme == "models" else f"{scheme}://"


def _is_for(key: Key, location: Location) -> bool:
    if location.scheme == "oci":
        return for_repository(key, location.host) is not None
    base = urlsplit(str(key.get("url", "")))
    return (base.scheme, base.netloc.lower()) == (location.scheme, location.host)


def connection_fields(key: Key) -> Key:
    pairs = (field.partition("=") for field in str(key.get("connection_string", "")).split(";"))
    return {name.strip(): value.strip() for name, _, value in pairs if value}


def secrets_of(key: Key) -> Iterator[str]:
    hidden = [v for name, v in key.items() if name not in (*_PUBLIC_FIELDS, *_ADDRESS_FIELDS)]
    hidden += [connection_fields(key).get(name) for name in ("AccountKey", "SharedAccessSignature")]
    if isinstance(headers := key.get("headers"), dict):
        hidden += headers.values()
    with suppress(ValueError):
        hidden += [header.partition(" ")[2] for header in login_of(key).values()]
    for value in hidden:
        if isinstance(value, str):
            yield from (value, quote(value, safe=""), json.dumps(value)[1:-1])
