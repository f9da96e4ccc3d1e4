"""Checks that Triton runs in explicit mode, and serves the sidecar's model folder."""

import secrets

from sidecar.runtimes.errors import Misconfigured, ServerAway, ServerError
from sidecar.runtimes.repository import Repository
from sidecar.runtimes.triton.control import Triton


async def verify(triton: Triton, repository: Repository) -> None:
    name = f"triton-mesh-probe-{secrets.token_hex(4)}"
    try:
        await triton.ask_to_unload(name)
    except ServerAway:
        raise
    except ServerError as error:
        if "not allowed" in str(error):
            raise Misconfigured(
                f"{triton.called} is not in explicit mode. "
                "Start it with --model-control-mode=explicit."
            ) from None
    probe = repository.root / name
    probe.mkdir()
    try:
        listed = name in await triton.index()
    finally:
        probe.rmdir()
    if not listed:
        raise Misconfigured(
            f"{triton.called} serves another folder than {repository.root}. "
            "Its --model-repository and the sidecar's --model-dir must be the same folder."
        )
