"""Opens remote stores, with credentials from a storage key or from the environment."""

import json
import os
import re
import ssl
from copy import copy
from dataclasses import replace
from datetime import timedelta
from functools import lru_cache, partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

from obstore.store import AzureStore, GCSStore, S3Store

from mesh.owner_limits import foreign_key
from mesh.owners import Owner
from mesh.sources import BUCKET_SCHEMES, SCHEME_BY_KEY_TYPE, Location
from sidecar.storage.errors import OverLimit, SourceError, redacted
from sidecar.storage.sources import keys, logins
from sidecar.storage.sources.buckets import BucketStore, Client
from sidecar.storage.sources.keys import Key
from sidecar.storage.sources.mlflow import MlflowStore
from sidecar.storage.sources.remote import Access, FetchLimits, RemoteStore
from sidecar.storage.sources.web import WebStore

_SECRET_VARIABLE = re.compile(r"(AWS|AZURE|GOOGLE)_.*(KEY|KEY_ID|SECRET|TOKEN)")
_NO_OCI_KEY = "a storage key of type oci, which a login, a private CA and plain HTTP need"
_S3_ENDPOINT_VARIABLES = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
# obstore goes on from the very byte where a connection broke. It neither shows a reply's headers
# nor notices silence, and its patience does not grow with progress, so `retried` does the rest.
_RETRIES: Any = {
    "max_retries": 2,
    "retry_timeout": timedelta(seconds=30),
    "backoff": {
        "init_backoff": timedelta(milliseconds=100),
        "max_backoff": timedelta(seconds=1),
        "base": 2,
    },
}


class Clients:
    """Reads a storage key at every use, so that a renewed secret needs no restart."""

    def __init__(self, config_dir: Path | None, limits: FetchLimits) -> None:
        self._config_dir, self.limits = config_dir, limits
        self._client = lru_cache(maxsize=32)(_client)  # Each keeps connections and tokens.

    def within(self, owner: Owner) -> "Clients":
        bound = copy(self)
        bound.limits = replace(self.limits, owner=owner)
        return bound

    def open(self, location: Location, name: str, as_before: bool) -> tuple[RemoteStore, str]:
        """Blocks, and returns the store and the source's path in it. `name` is the storage key."""
        key: Key = {}
        implied_by = "" if name else location.unpinned
        if name := name or keys.default_key(self._config_dir, location):
            self.admit_key(name, implied_by)
            key = keys.read_key(self._config_dir, name)
            location = keys.under_key(location, name, key)
        elif location.scheme == "models":
            raise SourceError(
                f"{location.unpinned} needs a storage key that names MLflow's server. Give "
                "storage_key, or put a key default_mlflow in --storage-config."
            )
        elif self.limits.owner and (ambient := _ambient_key(location.scheme)):
            self.admit_key(ambient, implied_by)
        if location.scheme == "oci":
            key = logins.for_repository(key, location.host) or {}
        client, access = self._client(
            location.scheme, location.host, location.query, name, json.dumps(key)
        )
        if not isinstance(client, ssl.SSLContext):
            return BucketStore(access, self.limits, client, as_before), location.path
        if location.scheme == "hf":
            from sidecar.storage.sources.hub import HubStore  # Its library is slow to import.

            access = access if name else replace(access, credentials="HF_TOKEN")
            return HubStore(access, self.limits, client, key, location.query), location.path
        if location.scheme == "oci":
            from sidecar.storage.sources.oci import OciStore  # Its library is slow to import.

            access = access if name else replace(access, credentials=_NO_OCI_KEY)
            return OciStore(access, self.limits, client, key), location.path
        if location.scheme == "models":
            bucket = partial(self.open, name=str(key.get("artifacts_key", "")), as_before=as_before)
            return MlflowStore(access, self.limits, client, key, bucket), location.path
        headers = {name: str(value) for name, value in key.get("headers", {}).items()}
        decoded = quote(location.path, safe="/:@!$&'()*+,;=[]|^")
        path = decoded if as_before else location.written
        return WebStore(access, self.limits, client, headers), path

    def open_azure(
        self, location: Location, account: str, as_before: bool
    ) -> tuple[RemoteStore, str] | None:
        """Blocks, and opens a web address as a container, unless a web key is meant for it."""
        if keys.default_key(self._config_dir, location):
            return None
        name, key = keys.for_azure_account(self._config_dir, account)
        if name:
            self.admit_key(name, location.unpinned)
        container, _, path = location.path.partition("/")
        client, access = self._client("az", container, "", name, json.dumps(key))
        assert not isinstance(client, ssl.SSLContext)
        # Messages and `--allow-source` go by the address as it is written.
        access = replace(access, scheme=location.scheme, host=f"{location.host}/{container}")
        if not name:
            access = replace(access, credentials="a storage key default_azure for this account")
        return BucketStore(access, self.limits, client, as_before), path

    def admit_key(self, name: str, implied_by: str = "") -> None:
        if self.limits.owner and (excess := foreign_key(self.limits.owner, name, implied_by)):
            raise OverLimit(excess)


def _ambient_key(scheme: str) -> str:
    """Names the default key for which the node's own credentials stand in, or returns ""."""
    if scheme == "hf":
        from huggingface_hub import get_token  # Its library is slow to import.

        return "default_hf" if get_token() else ""
    kinds = (kind for kind, its in SCHEME_BY_KEY_TYPE.items() if its == scheme)
    return f"default_{next(kinds)}" if scheme in BUCKET_SCHEMES else ""


def _client(
    scheme: str, host: str, query: str, name: str, key_json: str
) -> tuple[Client | ssl.SSLContext, Access]:
    """Returns a bucket's client, or the TLS settings for a web server."""
    key: Key = json.loads(key_json)
    ambient = (
        value for variable, value in os.environ.items() if _SECRET_VARIABLE.fullmatch(variable)
    )
    secrets = (*keys.secrets_of(key), *ambient)
    credentials = f"the storage key {name}" if name else "the node's environment"
    # obstore's timeout covers a whole download, so `BucketStore` times stalls itself.
    options: Any = {"timeout": timedelta(days=7)}
    if "certificate" in key:
        options["root_certificate"] = key["certificate"]
    try:
        make = {"s3": _s3, "gs": _gcs, "az": _azure}.get(scheme)
        client = make(host, key, options) if make else _web(key)
        if scheme in ("oci", "models"):
            logins.login_of(key)
    except Exception as error:
        why = redacted(str(error), secrets).partition("\n")[0].rstrip(".")
        raise SourceError(
            f"{Location(scheme, host, '').unpinned} cannot be opened with {credentials}: {why}. "
            "Correct the settings."
        ) from None
    return client, Access(scheme, host, credentials, secrets, query)


def _s3(bucket: str, key: Key, options: Any) -> Client:
    settings = _picked(key, region="region")
    ambient = next((os.environ[name] for name in _S3_ENDPOINT_VARIABLES if name in os.environ), "")
    if endpoint := key.get("endpoint_url"):
        endpoint = _endpoint(endpoint)
        settings |= {"endpoint": endpoint, "aws_endpoint_url_s3": endpoint}
    options["allow_http"] = (endpoint or ambient).startswith("http://")
    provider = None
    if "access_key_id" in key or "secret_access_key" in key:
        if "access_key_id" not in key or "secret_access_key" not in key:
            raise ValueError("it needs both access_key_id and secret_access_key")
        if not (key["access_key_id"] + key.get("session_token", "")).isprintable():
            raise ValueError("a credential holds a line break")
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


def _gcs(bucket: str, key: Key, options: Any) -> Client:
    settings = _picked(key, endpoint_url="base_url")
    if "private_key" in key:
        settings["service_account_key"] = json.dumps({"private_key_id": "", **key})
    options["allow_http"] = key.get("endpoint_url", "").startswith("http://")
    return GCSStore(bucket, config=settings, client_options=options, retry_config=_RETRIES)


def _azure(container: str, key: Key, options: Any) -> Client:
    fields = keys.connection_fields(key) | key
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


def _web(key: Key) -> ssl.SSLContext:
    if "client_certificate" in key:
        raise ValueError("client certificates are not supported")
    if not isinstance(key.get("headers", {}), dict):
        raise ValueError("headers is not a JSON object")
    return _tls(key.get("certificate", ""))


@lru_cache(maxsize=32)
def _tls(certificate: str) -> ssl.SSLContext:
    """Servers share these, as each holds all of the system's certificates."""
    tls = ssl.create_default_context()
    if certificate:
        tls.load_verify_locations(cadata=certificate)
    return tls


def _endpoint(given: str) -> str:
    endpoint = (given if "://" in given else f"https://{given}").rstrip("/")
    # obstore panics on a malformed endpoint, and not until it signs a request.
    if not re.fullmatch(r"https?://(\[[\da-fA-F:.]+\]|[\w.-]+)(:\d{1,5})?(/[\w./-]*)?", endpoint):
        raise ValueError("endpoint_url is not of the form https://host:port")
    return endpoint


def _picked(key: Key, **settings: str) -> Any:
    """Returns obstore's settings for the fields that the key has."""
    picked = {setting: key[field] for field, setting in settings.items() if field in key}
    if str(key.get("anonymous")).lower() == "true":
        picked["skip_signature"] = True
    return picked
