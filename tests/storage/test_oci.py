"""`oci://` sources, from a real registry that wants a password."""

import base64
import gzip
import json
import os
import ssl
import subprocess
import tarfile
import time
from dataclasses import replace

import aiohttp
import pytest
import trustme
import zstandard
from aiohttp import web
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import padding

from mesh.spec import Recipe
from tests.storage.kit import MODEL, Node, Valve, content, refusal, tarred, under, write
from tests.storage.kit import ensemble as ensemble_of
from tests.support.provision import program
from tests.support.registries import IMAGE_CONFIG, PASSWORD, USER, Registry, raw_layers

MIB = 2**20
WEIGHT = "application/vnd.cncf.model.weight.v1."
BASIC = base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()
FIXED = {**MODEL, "1/model.py": b"# fixed\n"}


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    with Registry(tmp_path_factory.mktemp("registry")).running() as registry:
        registry.push("plain", raw_layers(MODEL))
        yield registry


@pytest.fixture
def node(tmp_path, registry):
    return with_key(Node(tmp_path), registry)


def with_key(node, registry, **changes):
    node.add_key("reg", registry.key() | changes)
    return node


def layer(files, *others):
    return "application/vnd.oci.image.layer.v1.tar+gzip", tarred(files, *others), {}


def entry(name, kind, target=""):
    made = tarfile.TarInfo(name)
    made.type, made.linkname = kind, target
    return made


def image(registry, name, *layers):
    registry.push(name, layers, IMAGE_CONFIG)
    return registry.source(name)


async def test_an_artifact_may_mix_every_form_of_layer(node, registry):
    def packed(form, path, name=None):
        plain = gzip.decompress(tarred({name or path: path.encode()}))
        halves = (zstandard.compress(half) for half in (plain[:700], plain[700:]))
        data = {"tar": plain, "tar+gzip": gzip.compress(plain), "tar+zstd": b"".join(halves)}[form]
        return WEIGHT + form, data, {"org.cncf.model.filepath": path}

    layers = [packed("tar", "1/a"), packed("tar+gzip", "1/b"), packed("tar+zstd", "1/c")]
    registry.push("mixed:1", [*raw_layers(MODEL), *layers, packed("tar", "1/deep/d", "d")])
    more = {name: name.encode() for name in ("1/a", "1/b", "1/c", "1/deep/d")}
    assert await node.files(registry.source("mixed:1"), "reg") == under("m", MODEL | more)


async def test_raw_layers_are_inspected_without_their_download(node, registry):
    files = {**MODEL, "1/weights": os.urandom(MIB), "1/empty": b""}
    registry.push("raw", raw_layers(files))
    async with Valve(registry.port) as valve:
        with_key(node, registry, url=valve.endpoint)
        revision = await node.inspect(f"{valve.endpoint.replace('http', 'oci')}/raw", "reg")
        assert valve.passed_bytes < MIB / 10 < revision.parts[0].size_bytes
        assert content(await node.fetch(revision)) == under("m", files)


@pytest.mark.parametrize(
    ("pushed", "served"),
    [
        (["wrapped"], MODEL),
        (["config.pbtxt", "1/model.py"], MODEL),
        (["config.pbtxt", "1"], MODEL),
        (["packed.tar.gz"], MODEL),
        (["code.py"], {"1/model.py": b"# code"}),
    ],
    ids=["folder", "files", "both", "archive", "one file"],
)
async def test_what_oras_pushes_is_served(node, registry, tmp_path, pushed, served):
    others = {"packed.tar.gz": tarred(MODEL), "code.py": b"# code"}
    folder = write(tmp_path / "work", MODEL | under("wrapped") | others)
    login = [f"--username={USER}", f"--password={PASSWORD}", f"--registry-config={tmp_path}/none"]
    command = [program("oras"), "push", "--plain-http", *login, f"{registry.address}/by-oras:1"]
    subprocess.run([*command, *pushed], cwd=folder, check=True, capture_output=True)  # noqa: ASYNC221
    assert await node.files(registry.source("by-oras:1"), "reg") == under("m", served)


async def test_an_artifact_brings_the_steps_of_an_ensemble(node, registry):
    files = under("chain", ensemble_of("step")) | under("step")
    registry.push("team/chain", raw_layers(files))
    served = await node.files(registry.source("team/chain"), "reg")
    assert served == under("m", ensemble_of("step")) | under("step")


async def test_an_image_gives_what_a_container_would_see_in_its_models_folder(tmp_path, registry):
    system = {"usr/lib/big": os.urandom(2 * MIB), "models-old/x": b"x", "etc/.wh.motd": b""}
    odd = entry("dev/null", tarfile.CHRTYPE), entry("bin/sh", tarfile.SYMTYPE, "/bin/busybox")
    first = {"1/gone": b"1", "1/dir/old": b"2", "1/first": b"3", "1/swap/x": b"4", "9/x": b"5"}
    links = [
        entry("models/1/second", tarfile.LNKTYPE, "models/1/first"),
        entry("models/1/absolute", tarfile.SYMTYPE, "/models/1/model.py"),
        entry("models/1/relative", tarfile.SYMTYPE, "second"),
        entry("models/1/removed", tarfile.SYMTYPE, "/nowhere"),
    ]
    last = {"1/dir/new": b"6", "1/first": b"7", "1/swap": b"8", "1/model.py": FIXED["1/model.py"]}
    last |= dict.fromkeys(("1/.wh.gone", "1/dir/.wh..wh..opq", ".wh.9", "1/.wh.removed"), b"")
    source = image(
        registry,
        "image",
        layer(system | {"models/stale": b"0"}, *odd),
        layer({".wh.models": b""}),
        layer({}),
        layer(under("./models", MODEL | first)),
        layer({}, *links),
        layer(under("models", last)),
    )
    node = with_key(Node(tmp_path, max_unpacked_bytes=MIB), registry)
    kept = {
        "1/dir/new": b"6",
        "1/first": b"7",
        "1/second": b"3",
        "1/relative": b"3",
        "1/swap": b"8",
    }
    kept["1/absolute"] = FIXED["1/model.py"]
    assert await node.files(source, "reg") == under("m", FIXED | kept)


async def test_every_node_takes_the_same_image_of_an_index(node, registry):
    def built(os_name, architecture, files):
        pushed = registry.push("multi:part", [layer(under("models", files))], IMAGE_CONFIG)
        return pushed | {"platform": {"os": os_name, "architecture": architecture}}

    images = [built("unknown", "unknown", {}), built("linux", "arm64", FIXED)]
    index = {"mediaType": "application/vnd.oci.image.index.v1+json", "manifests": images}
    registry.put("multi:arm", index)
    images.append(built("linux", "amd64", MODEL))
    pushed = registry.put("multi:all", index)
    revision = await node.inspect(registry.source("multi:all"), "reg")
    assert revision.parts[0].commit == pushed["digest"]
    assert content(await node.fetch(revision)) == under("m")
    assert await node.files(registry.source("multi:arm"), "reg") == under("m", FIXED)


@pytest.mark.parametrize(
    ("layers", "config", "words"),
    [
        ([layer({"opt/model.py": b""})], IMAGE_CONFIG, "an image with no files in /models"),
        ([layer({"models/../../x": b""})], IMAGE_CONFIG, "would land outside"),
        ([layer({}, entry("models", tarfile.SYMTYPE, "/opt"))], IMAGE_CONFIG, "a link or a file"),
        ([layer({}, entry("models/a", tarfile.SYMTYPE, "/etc"))], IMAGE_CONFIG, "leads to no file"),
        (
            [layer({}, entry("models/a", tarfile.LNKTYPE, "etc/a"))],
            IMAGE_CONFIG,
            "leads to no file",
        ),
        ([layer({"models/a": bytes(2 * MIB)})], IMAGE_CONFIG, "Raise --max-model-size"),
        ([(f"{layer({})[0]}+encrypted", b"x", {})], IMAGE_CONFIG, "encrypted, which cannot"),
        (raw_layers({"../x": b"x"}), "x/y", "would land outside"),
        (raw_layers({**MODEL, "1/a": bytes(2 * MIB)}), "x/y", "Raise --max-model-size"),
        (raw_layers({**MODEL, "1/model.py/x": b"x"}), "x/y", "a file and a folder"),
        ([(WEIGHT + "tar", b"no tar", {})], "x/y", "damaged"),
        ([(WEIGHT + "tar+zstd", b"\x28\xb5\x2f\xfd" + bytes(range(99)), {})], "x/y", "damaged"),
        ([("application/vnd.ollama.image.model", b"x", {})], "x/y", "vnd.ollama.image.model"),
    ],
)
async def test_what_is_no_model_is_explained(tmp_path, registry, layers, config, words):
    registry.push("wrong", layers, config)
    node = with_key(Node(tmp_path, max_unpacked_bytes=MIB), registry)
    assert words in await refusal(node.inspect(registry.source("wrong"), "reg"))
    assert not list(node.scratch.glob("*"))


@pytest.mark.parametrize("form", ["raw", "tar"])
async def test_a_revision_keeps_its_digest_when_the_tag_moves(node, registry, form):
    def push(files):
        return registry.push(
            f"{form}/moves:live", [layer(files)] if form == "tar" else raw_layers(files)
        )

    source, first = registry.source(f"{form}/moves:live"), push(MODEL)["digest"]
    revision = await node.inspect(source, "reg")
    push(FIXED)
    assert revision.parts[0].commit == first
    assert content(await node.fetch(revision)) == under("m")
    assert await node.storage.has(revision, pinned=True) and not await node.storage.has(revision)
    assert await node.files(source, "reg") == under("m", FIXED)
    assert await node.files(f"{source}@{first}", "reg") == under("m")
    registry.delete(f"{form}/moves", first)
    assert "or run triton-mesh reload" in await refusal(node.fetch(revision))


async def test_what_does_not_match_its_digest_is_refused(node, registry):
    weights = os.urandom(MIB)
    pushed = registry.push("spoilt", raw_layers({**MODEL, "1/weights": weights}))
    revision = await node.inspect(registry.source("spoilt"), "reg")
    manifest = registry.stored(pushed["digest"])
    registry.stored(json.loads(manifest.read_text())["layers"][-1]["digest"]).write_bytes(
        bytes(MIB)
    )
    assert "1/weights is missing, or does not match" in await refusal(node.fetch(revision))
    manifest.write_text(manifest.read_text().replace("1/weights", "1/swapped"))
    assert f"@{pushed['digest']} does not match" in await refusal(node.fetch(revision))


async def test_a_layer_goes_on_from_where_it_broke(node, registry):
    files = {**MODEL, "1/weights": os.urandom(8 * MIB)}
    registry.push("large", [layer(files)])
    async with Valve(registry.port) as valve:
        with_key(node, registry, url=valve.endpoint)
        revision = await node.inspect(f"{valve.endpoint.replace('http', 'oci')}/large", "reg")
        valve.passed_bytes, valve.cuts_at_bytes = 0, 6 * MIB
        assert content(await node.fetch(revision)) == under("m", files)
        assert valve.cuts == 1 and valve.passed_bytes < 10 * MIB


@pytest.mark.parametrize(
    ("changes", "name", "words"),
    [
        ({}, "plain:2", "has no oci://{address}/plain:2. Check the name and the tag"),
        (
            {"password": "hunter2"},
            "plain",
            "401 Unauthorized. Check the credentials in the storage",
        ),
        ({"password": ""}, "plain", "needs both username and password"),
        ({"token": "hunter2\nx"}, "plain", "token holds a space or a line break"),
        ({"url": ""}, "plain", "is not for oci://{address}/plain, and is not sent there"),
        ({"url": "http://127.0.0.1:1"}, "plain", "is not sent there"),
        ({"url": "http://{address}/team"}, "plain", "is not sent there"),
        ({"url": "{address}"}, "plain", "SSL"),
        ({"type": "s3"}, "plain", "is of type s3, but the source is oci://"),
    ],
)
async def test_a_wrong_key_or_name_is_explained(node, registry, changes, name, words):
    with_key(node, registry, **{k: v.format(address=registry.address) for k, v in changes.items()})
    said = await refusal(node.inspect(registry.source(name), "reg"))
    assert words.format(address=registry.address) in said
    assert not any(secret in said for secret in (PASSWORD, BASIC, "hunter2"))


async def test_the_default_key_is_used_only_for_its_own_registry(node, registry):
    node.add_key("default_oci", registry.key() | {"url": "http://127.0.0.1:1"})
    assert "plain HTTP need" in await refusal(node.inspect(registry.source("plain")))
    node.add_key("default_oci", registry.key())
    assert await node.files(registry.source("plain")) == under("m")
    await node.storage.probe(Recipe(registry.source("plain")))


async def test_allow_source_names_repositories(tmp_path, registry):
    registry.push("team/a", [layer(MODEL)])
    node = with_key(Node(tmp_path, allowed=[registry.source("team")]), registry)
    revision = await node.inspect(registry.source("team/a:latest"), "reg")
    await node.storage.permit(revision)
    await node.storage.probe(revision.recipe)
    assert "cannot be listed" in await refusal(
        node.storage.list_models(revision.recipe.source, "reg")
    )
    other = Recipe(registry.source("plain"), "reg")
    assert "--allow-source" in await refusal(node.storage.inspect("m", other))
    assert "--allow-source" in await refusal(node.storage.permit(replace(revision, recipe=other)))


async def test_a_redirect_gets_no_password_and_cannot_ask_for_it(node, registry, serve):
    seen, is_open = [], True

    async def bucket(request):
        seen.append((request.path, request.headers.get("Authorization")))
        if is_open:
            return web.Response(body=registry.stored(request.path[1:]).read_bytes())
        return web.Response(status=401, headers={"WWW-Authenticate": f'Bearer realm="{there}/t"'})

    async def front(request):
        if "/blobs/" in request.path and "Authorization" in request.headers:
            raise web.HTTPTemporaryRedirect(f"{there}/{request.path.rpartition('/')[2]}")
        headers = {k: v for k, v in request.headers.items() if k in ("Accept", "Authorization")}
        async with aiohttp.request("GET", registry.url + request.path, headers=headers) as reply:
            return web.Response(status=reply.status, body=await reply.read())

    there, url = await serve(bucket), await serve(front)
    source = f"{url.replace('http', 'oci')}/plain"
    assert await with_key(node, registry, url=url).files(source, "reg") == under("m")
    is_open = False
    assert "401" in await refusal(node.inspect(source, "reg"))
    assert {(path[:7], login) for path, login in seen} == {("/sha256", None)}


class Tokens:
    """Signs the tokens that a real registry checks."""

    def __init__(self, authority):
        self._signer = authority.issue_cert("tokens", key_type=trustme.KeyType.RSA)
        self.logins, self.is_public = [], False

    async def grant(self, request):
        self.logins.append(login := request.headers.get("Authorization"))
        if login != f"Basic {BASIC}" and not self.is_public:
            return web.Response(status=401)
        return web.json_response({"token": self.token(request.query["scope"].split(":")[1])})

    def token(self, name):
        def encoded(data):
            return base64.urlsafe_b64encode(data).rstrip(b"=")

        leaf = ssl.PEM_cert_to_DER_cert(self._signer.cert_chain_pems[0].bytes().decode())
        header = {"typ": "JWT", "alg": "RS256", "x5c": [base64.b64encode(leaf).decode()]}
        access = [{"type": "repository", "name": name, "actions": ["pull"]}]
        claims = {"iss": "tokens", "aud": "models", "exp": int(time.time()) + 600, "access": access}
        signed = b".".join(encoded(json.dumps(part).encode()) for part in (header, claims))
        key = serialization.load_pem_private_key(self._signer.private_key_pem.bytes(), None)
        signature = key.sign(signed, padding.PKCS1v15(), hashes.SHA256())
        return (signed + b"." + encoded(signature)).decode()


@pytest.fixture
async def with_tokens(registry, tmp_path):
    """The same artifacts behind TLS from a private CA, with a token server on another port."""
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tokens, own = Tokens(authority), authority.issue_cert("127.0.0.1")
    own.configure_cert(tls)
    own.private_key_and_cert_chain_pem.write_to_path(both := str(tmp_path / "own.pem"))
    authority.cert_pem.write_to_path(root := str(tmp_path / "ca.pem"))
    runner = web.ServerRunner(web.Server(tokens.grant), shutdown_timeout=0.1)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=tls).start()
    realm = f"https://127.0.0.1:{runner.addresses[0][1]}/token"
    auth = {"realm": realm, "service": "models", "issuer": "tokens", "rootcertbundle": root}
    second = Registry(registry.folder)
    with second.running({"token": auth}, tls={"certificate": both, "key": both}):
        certificate = authority.cert_pem.bytes().decode()
        key = second.key() | {"url": f"https://{second.address}", "certificate": certificate}
        yield second.source("plain"), key, realm, tokens
    await runner.cleanup()


async def test_the_password_goes_only_to_a_token_server_that_the_key_names(node, with_tokens):
    source, key, realm, tokens = with_tokens

    async def refused(**changes):
        node.add_key("reg", key | changes)
        return await refusal(node.inspect(source, "reg"))

    assert "CERTIFICATE_VERIFY_FAILED" in await refused(certificate="")
    assert "give it as token_url in the storage key reg" in await refused()
    assert "401" in await refused(token="not.for.this")
    assert not tokens.logins
    assert "401" in await refused(token_url=realm, password="hunter2")
    docker_config = {"auths": {f"{key['url']}/v1/": {"auth": BASIC}, "other.example": {}}}
    for sound in (
        key | {"token_url": realm},
        key | {"token": tokens.token("plain")},
        docker_config | {"certificate": key["certificate"], "token_url": realm},
    ):
        node.add_key("reg", sound)
        assert await node.files(source, "reg") == under("m")

    tokens.is_public, tokens.logins = True, []
    node.add_key("reg", {"type": "oci", "certificate": key["certificate"]})
    await node.inspect(source, "reg")
    assert tokens.logins == [None]


async def test_a_token_that_has_expired_is_replaced(node, registry, serve):
    granted = []

    async def front(request):
        if request.path == "/token":
            granted.append(f"token-{len(granted)}")
            return web.json_response({"access_token": granted[-1]})
        is_manifest = "/manifests/" in request.path
        if request.headers.get("Authorization") != f"Bearer token-{0 if is_manifest else 1}":
            challenge = {"WWW-Authenticate": f'Bearer realm="{url}/token",service="models"'}
            return web.Response(status=401, headers=challenge)
        digest = pushed["digest"] if is_manifest else request.path.rpartition("/")[2]
        return web.Response(body=registry.stored(digest).read_bytes())

    url = await serve(front)
    pushed = registry.push("expiring", [layer({name: data}) for name, data in MODEL.items()])
    with_key(node, registry, url=url)
    assert (await node.inspect(f"{url.replace('http', 'oci')}/m", "reg")).parts[0].backend
    assert len(granted) == 2
