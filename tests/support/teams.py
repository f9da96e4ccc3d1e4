"""Nodes that have a token for the admin, one for inference and one for each owner."""

import json

from triton_mesh import Mesh, TlsFiles

ADMIN_TOKEN, INFERENCE_TOKEN = "the-admin-token", "the-inference-token"
ADMIN_FLAG = f"--admin-token={ADMIN_TOKEN}"


def token_of(owner):
    return f"{owner}-token"


def team_flags(folder, *owners, inference_token=False):
    """Writes the owners' tokens under `folder`: `take(2, *team_flags(tmp_path, "ads"))`.

    The harness makes its own admin calls to such nodes with the admin token.
    """
    (tokens := folder / "owner-tokens").mkdir(exist_ok=True)
    for owner in owners:
        (tokens / owner).write_text(token_of(owner))
    inference = [f"--inference-token={INFERENCE_TOKEN}"] if inference_token else []
    return [ADMIN_FLAG, f"--owner-tokens={tokens}", *inference]


def claim_flags(folder, key):
    """Writes a storage key that names the claim at `claims/models` under `folder`."""
    (keys := folder / "keys").mkdir()
    (keys / key).write_text(json.dumps({"type": "pvc", "name": "models"}))
    return [f"--storage-config={keys}", f"--pvc-dir={folder}/claims"]


def client(node, token):
    return Mesh(node.address, token=token, tls=TlsFiles())
