"""Parses a model's `source`, and decides whether a list of prefixes admits it."""

import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass
from urllib.parse import parse_qsl, quote, unquote, urlsplit

BUCKET_SCHEMES = ("s3", "gs", "az")
WEB_SCHEMES = ("https", "http")
PINNED_SCHEMES = ("hf", "oci", "models")  # A branch, a tag or an alias there can move.
SCHEMES = ("file", "pvc", "hf", "oci", *BUCKET_SCHEMES, *WEB_SCHEMES)  # Those before "://".
DOCKER_HUB = "docker.io"
SCHEME_BY_KEY_TYPE = {
    "s3": "s3",
    "gcs": "gs",
    "azure": "az",
    "http": "https",
    "https": "https",
    "hf": "hf",
    "oci": "oci",
    "mlflow": "models",
    "pvc": "pvc",
}

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://([^/?#]*)(.*)", re.DOTALL)
_AZURE = re.compile(r"(?i)https?://(\w+)(\.[\w.]+)?\.blob\.core\.windows\.net/+[^/?#][^?#]*")
_HOST = r"(\[[0-9A-Fa-f:.]+\]|[\w.-]+)(:\d{1,5})?"
_OCI_NAME = r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"
_OCI = re.compile(
    rf"/({_OCI_NAME}(?:/{_OCI_NAME})*)(?::(\w[\w.-]{{0,127}}))?(?:@(sha256:[0-9a-f]{{64}}))?/?",
    re.ASCII,
)
_MODELS = re.compile(r"/([^/]+?)(?:(@[^/@]+)|/([^/]+))(/.*)?")
_LOGGED_MODEL = re.compile(r"/(m-[0-9a-f]{32})/?")
_SIGNED = re.compile(r"sig($|n)|token|key|secret|credential|passw|pwd|auth|jwt", re.IGNORECASE)
_CLIMBS = re.compile(r"(^|[/\\])\.\.($|[/\\;])")  # Some web servers read `..;` or `..\` as `..`.
_USERINFO = re.compile(r"(?<=://)[^/\s]*@")
# It also matches a URL with no query. Otherwise a run of those would be read once for each.
_QUERY = re.compile(r"(://[^\s?]*)(?:\?[^\s)]*[^\s).,:;])?")
_CREDENTIALS = (
    "the source carries credentials, which would be stored in etcd. "
    "Put them in a file under --storage-config and name it with storage_key."
)


@dataclass(frozen=True, slots=True)
class Location:
    scheme: str  # It is "file" for a local path, and empty if the storage key decides.
    host: str  # A host, a bucket, a claim, a repository or a registered model.
    path: str  # A local path is absolute. Any other has no slash at either end.
    query: str = ""  # A web address's query, or the revision, tag or version that is asked for.
    written: str = ""  # A web address's path as it is sent, less its first slash.

    @property
    def unpinned(self) -> str:
        """The URL that `--allow-source` goes by, which has no revision, tag or version."""
        if self.scheme == "models":
            return f"models:/{self.host}"
        return f"{self.scheme}://{self.host}/{self.path}".rstrip("/")


def located(source: str, storage_key: str) -> Location:
    """Raises `ValueError` for a malformed source. The message quotes nothing that may be secret."""
    if storage_key and not re.fullmatch(r"[\w-][\w.-]*", storage_key):
        raise ValueError("storage_key must be the name of a file in the --storage-config folder.")
    if re.search(r"[\x00-\x1f\x7f]", source):
        raise ValueError("the source holds a line break or another control character.")
    if is_in_mlflow(source):
        return _in_mlflow(source.partition(":")[2])
    if url := _URL.fullmatch(source):
        return _url(url[1].lower(), url[2], url[3])
    if storage_key:
        _refuse_signed(source)
        return Location("", "", _key(source))
    if not source.startswith("/"):
        raise ValueError(
            "the source is a relative path. Give an absolute path, a URL such as "
            "s3://bucket/model, or a storage_key whose bucket holds it."
        )
    return Location("file", "", posixpath.normpath(source))


def prefix_of(text: str) -> str:
    """Normalises one prefix of `--allow-source`. Raises `ValueError` unless it is a path or URL."""
    if re.fullmatch(r"hf://[\w.-]+/?", text):  # A whole organisation.
        return text
    if re.fullmatch(r"models:/([^/@]+/?)?", text):  # Every model, or one.
        return text
    if whole := re.fullmatch(rf"oci://({_HOST})((/{_OCI_NAME})*)/?", text):
        return f"oci://{registry_named(whole[1])}{whole[4]}"
    where = located(text, "")
    if where.scheme in ("oci", "models"):
        raise ValueError(f"a prefix has no tag, alias or version. Write {where.unpinned}.")
    return where.path if where.scheme == "file" else f"{where.scheme}://{where.host}/{where.path}"


def is_allowed(url: str, prefixes: Sequence[str]) -> bool:
    """A prefix ends at a slash, so `bert` does not admit `bert-large`. No prefixes admit all."""
    if not prefixes:
        return True
    names = _names(url)
    if url.startswith(("http://", "https://")) and any(map(_CLIMBS.search, names)):
        return False
    return any(names[: len(each)] == each for each in map(_names, prefixes))


def _names(url: str) -> list[str]:
    """Splits a URL at its slashes. In a web address, an escaped slash is part of a name."""
    names = url.rstrip("/").split("/")
    if not url.startswith(("http://", "https://")):
        return names
    return [unquote(name, errors="surrogateescape") for name in names if name]


def azure_account(source: str) -> str:
    """Returns the storage account whose container a web address names, as ModelMesh reads it. It
    is "" for any other source, and for an address with a query, which only a web server takes."""
    return found[1].lower() if (found := _AZURE.fullmatch(source)) else ""


def is_in_mlflow(source: str) -> bool:
    return source.lower().startswith("models:/")


def registry_named(host: str) -> str:
    """Returns one name for the ways in which a registry is written."""
    host = host.lower()
    return DOCKER_HUB if host in ("index.docker.io", "registry-1.docker.io") else host


def pin_named(source: str, commit: str) -> str:
    """Says what a revision is pinned to, in the words of its store, as in "version 3"."""
    if is_in_mlflow(source):
        return f"version {commit}"
    return f"digest {commit}" if source.lower().startswith("oci:") else f"commit {commit}"


def without_credentials(text: str) -> str:
    """Takes the user, the password and the query out of every URL in a text."""
    return _QUERY.sub(r"\1", _USERINFO.sub("", text)) if "://" in text else text


def child_source(source: str, name: str) -> str:
    if source.lower().startswith("file://"):
        name = quote(name)
    return posixpath.join(source, name)


def escaped(address: str) -> str:
    """Escapes what cannot be sent as it is, such as a space, and leaves every escape alone."""
    return quote(address, safe="%/:?#[]@!$&'()*+,;=|^", errors="surrogateescape")


def _url(scheme: str, host: str, rest: str) -> Location:
    if scheme not in SCHEMES:
        raise ValueError(
            f"the source's scheme {scheme}:// is not known. "
            "Use a path, file://, s3://, gs://, az://, https://, hf://, oci://, models:/ or pvc://."
        )
    # A password may hold a slash, and then only the colon is left in the host.
    if "@" in host or (re.fullmatch(r"[^\[]*:.*\D.*", host) and "@" in rest):
        raise ValueError(_CREDENTIALS)
    if scheme == "file":
        if host not in ("", "localhost") or not rest.startswith("/"):
            raise ValueError("a file URL takes an absolute path, as in file:///models/name.")
        return Location("file", "", posixpath.normpath(unquote(rest)))
    _refuse_signed(rest)
    if scheme == "hf":
        if not (repo := re.fullmatch(r"([\w.-]+/[\w.-]+)(?:@([^/]+))?(/.*)?", host + rest)):
            raise ValueError(
                "the source names no repository. Write hf://ORG/NAME[@REVISION][/FOLDER]."
            )
        return Location(scheme, _key(repo[1]), _key(repo[3] or ""), unquote(repo[2] or ""))
    if scheme == "oci":
        return _in_oci(host, rest)
    if scheme == "pvc":
        if not re.fullmatch(r"[a-z0-9][a-z0-9.-]*", host):
            raise ValueError("the source names no claim. Write pvc://claim/path.")
        return Location(scheme, host, _key(rest))
    if scheme in BUCKET_SCHEMES:
        if not re.fullmatch(r"[\w$][\w.-]*", host):
            raise ValueError(f"the source names no bucket. Write {scheme}://bucket/path.")
        return Location(scheme, host, _key(rest))
    if not re.fullmatch(_HOST, host):
        raise ValueError(f"the source names no host. Write {scheme}://host/path.")
    parts = urlsplit(f"//{host}{rest}")
    return Location(scheme, host.lower(), _key(unquote(parts.path)), parts.query, parts.path[1:])


def _in_oci(host: str, rest: str) -> Location:
    """Docker would take `team/name` from Docker Hub, where anyone may own that name."""
    if not (re.fullmatch(_HOST, host) and (host == "localhost" or re.search("[.:]", host))):
        raise ValueError(
            "the source names no registry. Start with one that has a dot or a port, as in "
            "oci://docker.io/NAME or oci://registry:5000/NAME."
        )
    if not (found := _OCI.fullmatch(rest)):
        raise ValueError(
            "the source names no artifact or image. Write oci://REGISTRY/NAME, in lower case, "
            "and then :TAG or @sha256:DIGEST."
        )
    registry, (name, tag, digest) = registry_named(host), found.groups()
    name = f"library/{name}" if registry == DOCKER_HUB and "/" not in name else name
    return Location("oci", f"{registry}/{name}", "", digest or tag or "latest")


def _in_mlflow(rest: str) -> Location:
    _refuse_signed(rest)
    if logged := _LOGGED_MODEL.fullmatch(rest):
        return Location("models", logged[1], "")
    if not (found := _MODELS.fullmatch(rest)) or found[1] in (".", ".."):
        raise ValueError(
            "the source names no version of a model. Write models:/NAME@ALIAS or "
            "models:/NAME/VERSION, with one slash, and name the server in a storage key."
        )
    return Location("models", found[1], _key(found[4] or ""), found[2] or found[3])


def _refuse_signed(path: str) -> None:
    query = parse_qsl(path.partition("?")[2], keep_blank_values=True)
    if any(_SIGNED.search(name) for name, _ in query):
        raise ValueError(_CREDENTIALS)


def _key(path: str) -> str:
    names = [name for name in path.split("/") if name not in ("", ".")]
    if ".." in names:
        raise ValueError("the source holds '..'. Write the path without it.")
    return "/".join(names)
