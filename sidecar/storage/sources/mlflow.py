"""Reads one version of a model in MLflow's registry, through the server's REST API.

MLflow lists a file's size and nothing else, and a file can be logged again under the same name, so
files are downloaded to be hashed. Large files beside an `MLmodel` are not, as that file gets a new
id with each logging. They are identified by the small files' hashes, their version and their size.
"""

import json
import posixpath
import re
import ssl
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from http import HTTPStatus
from itertools import accumulate
from typing import Any
from urllib.parse import quote, unquote, urlencode, urlsplit

import aiohttp

from mesh.downloads import may_pass
from mesh.sources import Location, located
from sidecar.storage.errors import SourceError, redacted, too_large
from sidecar.storage.files import (
    MAX_DEPTH,
    MAX_FILES,
    File,
    Tree,
    digest_of,
    is_clutter,
    leaves_folder,
    too_deep,
    too_many_files,
)
from sidecar.storage.sources.buckets import BucketStore
from sidecar.storage.sources.http_store import HttpStore, range_of
from sidecar.storage.sources.keys import Key
from sidecar.storage.sources.logins import login_of
from sidecar.storage.sources.remote import (
    Absent,
    Access,
    FetchLimits,
    Mismatch,
    RemoteStore,
    Span,
)
from sidecar.storage.sources.store import Store
from sidecar.storage.threads import in_parallel, reading

_ARTIFACTS = "/api/2.0/mlflow-artifacts/artifacts"
_BUCKETS = {"s3": "s3", "gs": "gs", "wasbs": "az", "abfss": "az"}
_MOST_REPLY_BYTES = 64 * 2**20
_DESCRIPTION = "MLmodel"
_HASHED_FILES = 32
_HASHED_BYTES = 16 * 2**20  # This is for those files together.
_MOST_WORDS = 200

BucketOpener = Callable[[Location], tuple[RemoteStore, str]]  # It blocks.


class MlflowStore(HttpStore):
    """`access.host` is the model's name, and `access.query` is its version, stage or `@alias`.
    Once that is resolved, paths start from the top of the server's artifacts."""

    def __init__(
        self, access: Access, limits: FetchLimits, tls: ssl.SSLContext, key: Key, open: BucketOpener
    ) -> None:
        headers = {name: str(value) for name, value in key.get("headers", {}).items()}
        super().__init__(access, limits, tls, headers | login_of(key))
        self._server, self._open_bucket = str(key["url"]).rstrip("/"), open
        self._root = ""
        self._trees: dict[str, Tree | None] = {}

    async def resolved(self, path: str) -> tuple[Store, str]:
        self._admitted(path)
        place = await self._retried(self._place)
        address = urlsplit(place)
        if scheme := _BUCKETS.get(address.scheme):
            bucket, _, azure_host = address.netloc.partition("@")
            account = azure_host.partition(".")[0]
            return await self._in_bucket(f"{scheme}://{bucket}{address.path}", account, path)
        # As the server itself does, this takes a proxied address to be its own, whatever its host.
        if address.scheme == "mlflow-artifacts":
            root = address.path
        elif address.scheme in ("http", "https") and _ARTIFACTS in address.path:
            root = unquote(address.path.partition(_ARTIFACTS)[2])
        else:
            raise SourceError(
                f"{self.url('')} has its files at {place}, which MLflow does not serve. Log the "
                "model to an experiment whose artifacts are proxied or in a bucket, or name "
                "those files as the source."
            )
        if not (root := root.strip("/")) or leaves_folder(root):
            raise SourceError(f"{self.url('')} has {place} as its files. Register it again.")
        self._root = root
        return self, posixpath.join(root, path).rstrip("/")

    def url(self, path: str) -> str:
        version = self.commit or self.access.query
        version = version if version[:1] in ("@", "") else f"/{version}"
        below = posixpath.relpath(path, self._root) if self._root and path else path
        return f"models:/{self.access.host}{version}/{below}".removesuffix("/.").rstrip("/")

    def missing(self, path: str) -> SourceError:
        return SourceError(f"there is nothing at {self.url(path)}. Check it in MLflow.")

    def _unpinned(self, path: str) -> str:
        return f"models:/{self.access.host}"

    async def _file(self, path: str) -> File | None:
        """A listing of a file's own path is empty, so its folder is listed."""
        folder, name = posixpath.split(path)
        sizes = (await self._entries(folder))[1] if self._holds(path) else {}
        return (await self._tagged(folder, {name: sizes[name]}))[name] if name in sizes else None

    async def _tree(self, path: str) -> Tree | None:
        if path not in self._trees and self._holds(path) and not await self._is_file(path):
            sizes: dict[str, int] = {}
            pending, count = [""], 0
            while pending:
                below = pending.pop()
                folders, files = await self._entries(posixpath.join(path, below).rstrip("/"))
                pending += (posixpath.join(below, name) for name in folders)
                sizes |= {posixpath.join(below, name): size for name, size in files.items()}
                if (count := count + len(folders) + len(files)) > MAX_FILES:
                    raise too_many_files(self.url(path))
                if below.count("/") > MAX_DEPTH:
                    raise too_deep(self.url(path))
            self._trees[path] = Tree(await self._tagged(path, sizes)) if sizes else None
        return self._trees.get(path)

    async def _children(self, path: str) -> tuple[list[str], list[str]]:
        folders, files = await self._entries(path)
        return folders, list(files)

    async def _chunks(self, file: File, span: Span) -> AsyncGenerator[bytes, None]:
        """It compares no ETag, as a server that proxies a bucket makes one up for each request."""
        address = f"{self._server}{_ARTIFACTS}/{quote(file.path)}"
        async with self._reply("GET", file.path, address, range_of(span)) as reply:
            if self._size_sent(file, span, reply) not in (None, file.size_bytes):
                raise Mismatch
            async for chunk in self._body(reply):
                yield chunk

    async def _place(self) -> str:
        """Pins the version, and returns the address of its files."""
        name, asked = self.access.host, self.access.query
        with self._understood():
            if not asked:
                return str((await self._logged_model(name))["artifact_uri"])
            self.commit = self.commit or await self._version(name, asked)
            found = await self._ask(
                "model-versions/get-download-uri", name=name, version=self.commit
            )
            place = str(found["artifact_uri"])
            if logged := re.fullmatch(r"models:/(m-\w+)", place):
                return str((await self._logged_model(logged[1]))["artifact_uri"])
            if run := re.fullmatch(r"runs:/+([^/]+)/*(.*?)/*", place):
                return await self._place_in_run(*run.groups())
            return place

    async def _version(self, name: str, asked: str) -> str:
        if asked.isdecimal():
            return str(int(asked))
        if asked.startswith("@"):
            found = await self._ask("registered-models/alias", name=name, alias=asked[1:])
            return str(int(found["model_version"]["version"]))
        stage = {} if asked.lower() == "latest" else {"stages": asked}
        found = await self._ask("registered-models/get-latest-versions", name=name, **stage)
        if not (versions := [int(each["version"]) for each in found.get("model_versions", ())]):
            raise SourceError(f"{self.url('')} names no version. Register one, or name another.")
        return str(max(versions))

    async def _place_in_run(self, run_id: str, path: str) -> str:
        """MLflow 3 keeps a run's models apart from its other artifacts."""
        run = (await self._ask("runs/get", run_id=run_id))["run"]
        name, _, below = path.partition("/")
        for output in reversed(run.get("outputs", {}).get("model_outputs", ())):
            with suppress(Absent):  # Another model of the run may have been deleted.
                if (model := await self._logged_model(output["model_id"]))["name"] == name:
                    return posixpath.join(model["artifact_uri"], below)
        return posixpath.join(run["info"]["artifact_uri"], path)

    async def _logged_model(self, model_id: str) -> Any:
        return (await self._ask(f"logged-models/{quote(model_id, safe='')}"))["model"]["info"]

    async def _in_bucket(self, address: str, account: str, path: str) -> tuple[Store, str]:
        """`--allow-source` admits the bucket's folder through the model's name. An owner's
        `sources` do not, as whoever registers a version chooses the folder."""
        try:
            location = located(address, "")
        except ValueError as error:
            raise SourceError(f"{self.url('')} has its files at {address}, and {error}") from None
        store, root = await reading(lambda _: self._open_bucket(location))
        if account and not (isinstance(store, BucketStore) and store.azure_account == account):
            raise SourceError(
                f"{self.url('')} has its files in the Azure account {account}. Give the MLflow "
                "key an artifacts_key with that account_name."
            )
        if self.limits.allowed:
            store.limits = replace(store.limits, allowed=[store.url(root)])
        store.commit = self.commit
        return store, posixpath.join(root, path).rstrip("/")

    def _holds(self, path: str) -> bool:
        """What lies beside a version's files belongs to other models."""
        return f"{path}/".startswith(f"{self._root}/")

    async def _is_file(self, path: str) -> bool:
        """Some stores list a file as a folder that holds it."""
        folder, name = posixpath.split(path)
        return name in (await self._entries(folder))[1]

    async def _entries(self, path: str) -> tuple[list[str], dict[str, int]]:
        """Returns the folders, and the size of each file, directly in a folder."""
        with self._understood():
            listed = (await self._answer(_ARTIFACTS, path=path)).get("files", ())
            named = {posixpath.basename(each["path"]): each for each in listed}
            kept = {n: e for n, e in named.items() if n not in ("", ".") and not is_clutter(n)}
            sizes = {n: int(e.get("file_size", 0)) for n, e in kept.items() if not e.get("is_dir")}
            return sorted(kept.keys() - sizes), sizes

    async def _tagged(self, folder: str, sizes: Mapping[str, int]) -> dict[str, File]:
        files = {name: File(posixpath.join(folder, name), sizes[name], "") for name in sizes}
        if (size_bytes := sum(sizes.values())) > self.limits.size_bytes:
            raise too_large(self.url(folder), size_bytes, self.limits.size_bytes)
        chosen = sorted(files, key=lambda name: (name != _DESCRIPTION, sizes[name], name))
        if _DESCRIPTION in files:
            totals = accumulate(sizes[name] for name in chosen[:_HASHED_FILES])
            chosen = chosen[: sum(total_bytes <= _HASHED_BYTES for total_bytes in totals)]

        async def hashed(name: str) -> str:
            file = files[name]
            return await self._of_listed(file, lambda: self._hashed(self._counted(file, None)))

        tags = dict(zip(chosen, await in_parallel(chosen, hashed), strict=True))
        others = "version:" + digest_of((self.commit, folder, *tags.values()))
        return {name: replace(file, tag=tags.get(name, others)) for name, file in files.items()}

    async def _ask(self, route: str, **query: str) -> Any:
        return await self._answer(f"/api/2.0/mlflow/{route}", **query)

    async def _answer(self, route: str, **query: str) -> Any:
        async with self._reply("GET", "", f"{self._server}{route}?{urlencode(query)}") as reply:
            body = await self._whole(reply, _MOST_REPLY_BYTES)
            self._check_answer(reply, body)
        return await reading(lambda _: json.loads(body))

    def _check_answer(self, reply: aiohttp.ClientResponse, body: bytes) -> None:
        if reply.status == HTTPStatus.OK:
            return
        words = body.decode(errors="replace") if reply.content_type == "text/plain" else ""
        with suppress(ValueError, LookupError, TypeError):
            words = str(json.loads(body)["message"])
        words = redacted(words, self.access.secrets)[:_MOST_WORDS].strip().rstrip(".")
        if reply.status == HTTPStatus.NOT_FOUND:
            raise Absent(words)
        if reply.status == HTTPStatus.BAD_REQUEST and words:
            raise SourceError(f"MLflow refuses {self.url('')}: {words}. Check the source.")
        asked_s = self._asked_s(reply) if may_pass(reply.status) else 0
        raise self._rejected("", reply.status, words and f"({words})", asked_s)

    @contextmanager
    def _understood(self) -> Iterator[None]:
        try:
            yield
        except Absent as absent:
            if not str(absent):
                raise self._not_mlflow() from None
            raise SourceError(
                f"MLflow has no {self.url('')}: {absent}. Check the source. If a revision is "
                "pinned to a version that is gone, run triton-mesh reload."
            ) from None
        except (ValueError, LookupError, TypeError, AttributeError):
            raise self._not_mlflow() from None

    def _not_mlflow(self) -> SourceError:
        return self._unreachable("", "its answer is not MLflow's", False, self._server)
