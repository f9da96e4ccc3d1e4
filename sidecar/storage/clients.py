"""Makes obstore clients from the environment, or from a storage key as ModelMesh writes it."""

import json
import os
import posixpath
import re
from collections.abc import Iterator
from datetime import timedelta
from functools import lru_cache
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from obstore.store import AzureStore, GCSStore, HTTPStore, S3Store

from sidecar.storage.errors import SourceError, redacted
from sidecar.storage.remote import Remote, RemoteStore
from sidecar.storage.sources import WEB_SCHEMES, Location

Key = dict[str, Any]

_SCHEME_BY_TYPE = {"s3": "s3", "gcs": "gs", "azure": "az", "http": "https", "https": "https"}
_PUBLIC_FIELDS = ("type", "bucket", "default_bucket", "container", "region", "account_name")
_ADDRESS_FIELDS = ("endpoint_url", "url")
_SECRET_VARIABLE = re.compile(r"(AWS|AZURE|GOOGLE)_.*(KEY|KEY_ID|SECRET|TOKEN)")
_S3_ENDPOINT_VARIABLES = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
_RETRIES: Any = {  # Enough for a dropped connection. The mesh retries everything else.
    "max_retries": 2,
    "retry_timeout": timedelta(seconds=30),
    "backoff": {
        "init_backoff": timedelta(milliseconds=100),
        "max_backoff": timedelta(seconds=1),
        "base": 2,
    },
}


class Clients:
    """Reads a key at every use, so a renewed secret needs no restart. `open` blocks."""

    def __init__(self, config_dir: Path | None, stall_timeout_s: float, limit_bytes: int) -> None:
        self._config_dir = config_dir
        self._stall_timeout_s, self._limit_bytes = stall_timeout_s, limit_bytes
        self._remote = lru_cache(maxsize=32)(_remote)  # A client keeps connections and tokens.

    def open(self, location: Location, storage_key: str) -> tuple[RemoteStore, str]:
        """The store, and the source's path in it."""
        key = self._key(storage_key) if storage_key else {}
        if storage_key:
            location = _under_key(location, storage_key, key)
        remote = self._remote(
            location.scheme, location.host, location.query, storage_key, json.dumps(key)
        )
        return RemoteStore(remote, self._stall_timeout_s, self._limit_bytes), location.path

    def _key(self, name: str) -> Key:
        if self._config_dir is None:
            raise SourceError(
                f"the storage key {name} cannot be looked up. Start the node with --storage-config."
            )
        try:
            key = json.loads((self._config_dir / name).read_bytes())
        except OSError as error:
            raise SourceError(
                f"the storage key {name} cannot be read from {self._config_dir}: "
                f"{error.strerror}. Add it to the storage secret."
            ) from None
        except ValueError as error:
            line = f" (line {error.lineno})" if isinstance(error, json.JSONDecodeError) else ""
            raise SourceError(f"the storage key {name} is not JSON{line}. Correct it.") from None
        if not isinstance(key, dict) or str(key.get("type", "s3")) not in _SCHEME_BY_TYPE:
            raise SourceError(
                f"the storage key {name} is of no known type. "
                "Make it a JSON object whose type is s3, gcs, azure or http."
            )
        return {field: value for field, value in key.items() if value not in ("", None)}


def _under_key(location: Location, name: str, key: Key) -> Location:
    kind = key.get("type", "s3")
    scheme = _SCHEME_BY_TYPE[kind]
    if location.scheme and location.scheme.replace("https", "http") != scheme.replace(
        "https", "http"
    ):
        raise SourceError(
            f"the storage key {name} is of type {kind}, but the source is {location.scheme}://. "
            "Use a key of the source's type."
        )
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
        path = posixpath.join(unquote(base.path), location.path).strip("/")
        return Location(base.scheme, base.netloc, path, base.query)
    if base.netloc and (base.scheme, base.netloc.lower()) != (location.scheme, location.host):
        raise SourceError(
            f"the storage key {name} is for {base.scheme}://{base.netloc}, and is not sent to "
            f"{location.scheme}://{location.host}. Use a key for that server."
        )
    return location


def _remote(scheme: str, host: str, query: str, name: str, key_json: str) -> Remote:
    key: Key = json.loads(key_json)
    secrets = (*_secrets(key), *(v for k, v in os.environ.items() if _SECRET_VARIABLE.fullmatch(k)))
    origin = f"the storage key {name}" if name else "the node's environment"
    # obstore's limit is on the whole download. Stalls are timed where the bytes arrive.
    options: Any = {"timeout": timedelta(days=7)}
    if "certificate" in key:
        options["root_certificate"] = key["certificate"]
    client: S3Store | GCSStore | AzureStore | HTTPStore
    try:
        match scheme:
            case "s3":
                client = _s3(host, key, options)
            case "gs":
                client = _gcs(host, key, options)
            case "az":
                client = _azure(host, key, options)
            case _:
                client = _web(f"{scheme}://{host}/{query and '?'}{query}", key, options)
    except Exception as error:
        why = redacted(str(error), secrets).partition("\n")[0]
        raise SourceError(
            f"{scheme}://{host} cannot be opened with {origin}: {why}. Correct the settings."
        ) from None
    return Remote(client, scheme, host, origin, secrets)


def _s3(bucket: str, key: Key, options: Any) -> S3Store:
    settings = _picked(key, region="region")
    ambient = next((os.environ[name] for name in _S3_ENDPOINT_VARIABLES if name in os.environ), "")
    if endpoint := key.get("endpoint_url"):
        endpoint = (endpoint if "://" in endpoint else f"https://{endpoint}").rstrip("/")
        settings |= {"endpoint": endpoint, "aws_endpoint_url_s3": endpoint}
    options["allow_http"] = (endpoint or ambient).startswith("http://")
    provider = None
    if "access_key_id" in key or "secret_access_key" in key:
        if "access_key_id" not in key or "secret_access_key" not in key:
            raise ValueError("it needs both access_key_id and secret_access_key")
        # Given as settings, these would be mixed with a session token from the environment.
        credential: Any = {
            "access_key_id": key["access_key_id"],
            "secret_access_key": key["secret_access_key"],
            "token": key.get("session_token"),
            "expires_at": None,
        }
        provider = credential.copy
    return S3Store(
        bucket,
        config=settings,
        client_options=options,
        retry_config=_RETRIES,
        credential_provider=provider,
    )


def _gcs(bucket: str, key: Key, options: Any) -> GCSStore:
    settings = _picked(key, endpoint_url="base_url")
    if "private_key" in key:
        settings["service_account_key"] = json.dumps({"private_key_id": "", **key})
    options["allow_http"] = key.get("endpoint_url", "").startswith("http://")
    return GCSStore(bucket, config=settings, client_options=options, retry_config=_RETRIES)


def _azure(container: str, key: Key, options: Any) -> AzureStore:
    fields = _connection_fields(key) | key
    settings = _picked(
        fields,
        AccountName="account_name",
        AccountKey="account_key",
        SharedAccessSignature="sas_key",
        BlobEndpoint="endpoint",
        account_name="account_name",
        account_key="account_key",
        client_id="client_id",
        client_secret="client_secret",
        tenant_id="tenant_id",
        endpoint_url="endpoint",
    )
    if "endpoint" not in settings and "EndpointSuffix" in fields and "account_name" in settings:
        settings["endpoint"] = f"https://{settings['account_name']}.blob.{fields['EndpointSuffix']}"
    options["allow_http"] = settings.get("endpoint", "").startswith("http://")
    return AzureStore(container, config=settings, client_options=options, retry_config=_RETRIES)


def _web(url: str, key: Key, options: Any) -> HTTPStore:
    if "client_certificate" in key:
        raise ValueError("client certificates are not supported")
    options["allow_http"] = url.startswith("http://")
    if "headers" in key:
        options["default_headers"] = key["headers"]
    return HTTPStore(url, client_options=options, retry_config=_RETRIES)


def _picked(key: Key, **settings: str) -> Any:
    """obstore's settings for those of the key's fields that are present."""
    picked = {setting: key[field] for field, setting in settings.items() if field in key}
    if str(key.get("anonymous")).lower() == "true":
        picked["skip_signature"] = True
    return picked


def _connection_fields(key: Key) -> Key:
    pairs = (field.partition("=") for field in str(key.get("connection_string", "")).split(";"))
    return {name.strip(): value.strip() for name, _, value in pairs if value}


def _secrets(key: Key) -> Iterator[str]:
    hidden = [v for name, v in key.items() if name not in (*_PUBLIC_FIELDS, *_ADDRESS_FIELDS)]
    hidden += [
        _connection_fields(key).get(name) for name in ("AccountKey", "SharedAccessSignature")
    ]
    if isinstance(headers := key.get("headers"), dict):
        hidden += headers.values()
    for value in hidden:
        if isinstance(value, str):
            yield from (value, quote(value, safe=""), json.dumps(value)[1:-1])
