"""Loads and unloads the parts of a copy together, and reads back how Triton has loaded them."""

import asyncio
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

from mesh import backends, gpus, humanize
from mesh.footprint import Sizing
from mesh.interface import signature_of
from mesh.state import Fault, Part, Problem, Revision, Role
from sidecar.protocols import pbtxt
from sidecar.protocols.calls.interfaces import interface_of
from sidecar.runtimes import imports
from sidecar.runtimes.errors import LoadFailed, ServerAway, ServerError
from sidecar.runtimes.interface import Loaded
from sidecar.runtimes.names import for_client
from sidecar.runtimes.repository import Repository
from sidecar.runtimes.sharing import Hold
from sidecar.runtimes.triton.control import Triton
from sidecar.storage.layouts import config

_CAUSE_LENGTH = 600
# ONNX Runtime's errors for a file that it cannot take. The same codes can also mean a full GPU.
_ONNX_RUNTIME = (
    r"onnx runtime error (?:[79]|10): |onnx runtime error \d+: (?:Load model from "
    r"|.{0,200}(?:cannot get file size|External initializer|ShapeInferenceError))"
)
# ONNX Runtime quotes the place in its C++ source, often at greater length than the cause.
_CPP_PLACE = re.compile(r"/\S{1,300}\.(?:h|cc):\d+ [^()]{1,400}\([^()]{0,800}\)(?: const)? ")
# Triton's errors for a missing backend or package, a refused config, and a broken model.
_LASTING = re.compile(
    r"unable to find backend library|failed to poll|^Invalid argument: "
    r"|^(ModuleNotFound|Syntax|Indentation|Tab)Error: |has no attribute 'TritonPythonModel'"
    rf"|{_ONNX_RUNTIME}|^Unsupported: "
    r"|EngineArgs\.__init__\(\) got an unexpected|validation errors? for ModelConfig"
)
_OF_AN_IMPORT = re.compile(r"\b(ModuleNotFound|Import)Error: ")
_WITHOUT_REQUIREMENTS = (
    "For a package, put a requirements.txt in the model's folder and run the nodes with "
    "--package-index URL. For code that lies beside the model at its source, list it under helpers"
)
_HINTS = {
    r".*EngineArgs\.__init__\(\) got an unexpected": (
        " (this release of vLLM has no such argument; correct engine or model.json)"
    ),
    r".*trust_remote_code=True": " (to run its code, set engine: {trust_remote_code: true})",
    r"FileNotFoundError": " (if that lies beside the model at its source, list it under helpers)",
    r"onnx runtime error .*cannot get file size": (
        " (put that external data beside the model, and name their folder as the source)"
    ),
    r"onnx runtime error .*(Unsupported model IR version|support for domain)": (
        " (export the model for that version, or use a newer Triton)"
    ),
}


class Loader:
    def __init__(self, triton: Triton, repository: Repository) -> None:
        self._triton, self._repository = triton, repository

    async def load(self, hold: Hold) -> None:
        # Shared steps load first. Inside the ensemble's load, a hung step would hold them up.
        shared = [step for step in hold.of(Role.STEP) if len(step.users) > 1]
        try:
            for model in (*hold.of(Role.HELPER), *shared, *hold.of(Role.MAIN)):
                async with model.lock:
                    await self._load_once(model.name)
        except ServerAway:
            raise
        except ServerError as error:
            in_full = str(error)
            cause = _tidy(for_client(in_full, hold.model, hold.revision.id, hold.names))
            is_lasting = lasting(cause)
            if _OF_AN_IMPORT.search(cause) and (way_out := self._for_imports(hold, cause)):
                cause = f"{cause.rstrip('.')}. {way_out}"
            if "failed to poll" in cause:  # All that Triton says of a config that it cannot take.
                suspects = ", ".join(self._suspects(hold)[:3])
                hint = f"it may not know {suspects}" if suspects else "its log has the reason"
                cause = in_full = f"Triton refused config.pbtxt; {hint}"
            raise LoadFailed(Problem(Fault.ERROR, cause, lasting=is_lasting), in_full) from None

    async def renew(self, hold: Hold) -> None:
        """Triton loads a version that has changed in the background, and then swaps it in."""
        for part in hold.revision.parts:
            if backends.of(part).own_process:
                model = hold.parts[part.name]
                async with model.lock:
                    self._repository.mark_changed(model)
                    await self._triton.load(model.name)

    async def outlast_load(self, hold: Hold) -> None:
        while True:
            with suppress(ServerError):
                if Loaded.LOADING not in map((await self._triton.index()).get, hold.names.values()):
                    return
            await asyncio.sleep(0.5)

    async def unload(self, hold: Hold, broken: bool) -> None:
        for model in (*hold.of(Role.MAIN), *hold.of(Role.STEP)):
            model.users.discard(hold)
            if not model.users:
                await self._triton.unload(model.name, broken)
        await self.release_helpers(hold)
        for model in hold.of(Role.HELPER):
            await self._triton.await_unloaded(model.name, broken)

    async def release_helpers(self, hold: Hold) -> None:
        for model in hold.of(Role.HELPER):
            model.users.discard(hold)
            async with model.lock:
                if not model.users:
                    await self._triton.ask_to_unload(model.name)

    async def corrected(self, sizing: Sizing, hold: Hold) -> tuple[Part, ...]:
        revision, names = hold.revision, hold.names
        parts = [await self._correct(sizing, revision, p, names[p.name]) for p in revision.parts]
        return tuple(parts) if tuple(parts) != revision.parts else ()

    def _for_imports(self, hold: Hold, cause: str) -> str:
        """Says how to go on after a failed import. An ensemble's error names the step."""
        parts = [part for part in hold.revision.parts if part.backend == "python"]
        parts = [part for part in parts if f"'{part.name}'" in cause] or parts
        if any(config.ENVIRONMENT.encode() in text for text in self._configs(hold, parts)):
            return f"Add the package to the environment that its {config.ENVIRONMENT} names"
        usual = _WITHOUT_REQUIREMENTS if parts and "ModuleNotFoundError" in cause else ""
        return imports.way_out(hold, parts, self._repository) or usual

    def _suspects(self, hold: Hold) -> list[str]:
        """Returns the unknown words in a copy's configs, which are either new or misspelt."""
        with suppress(pbtxt.ConfigError):
            texts = self._configs(hold, hold.revision.parts)
            return [word for text in texts for word in pbtxt.unknown_words(text)]
        return []

    def _configs(self, hold: Hold, parts: Iterable[Part]) -> list[bytes]:
        cache = self._repository.cache
        manifest = cache.manifest((hold.model, hold.revision.id))
        names = (f"{part.name}/{config.FILE_NAME}" for part in parts)
        entries = filter(None, map(manifest.files.get, names)) if manifest else ()
        with suppress(OSError):
            return [cache.blobs.path(entry.sha256).read_bytes() for entry in entries]
        return []

    async def _load_once(self, name: str) -> None:
        # Loading a loaded Python model would reload it.
        if (await self._triton.index()).get(name) is not Loaded.READY:
            await self._triton.load(name)

    async def _correct(self, sizing: Sizing, revision: Revision, part: Part, name: str) -> Part:
        versions = await self._triton.versions(name)
        found = await self._triton.config(name)
        loaded = config.as_loaded(part, found, len(versions))
        if part.role is Role.MAIN:
            loaded = replace(loaded, signature=signature_of(interface_of(found, versions, ())))
        steered = gpus.steering(part, revision.parts, sizing.asked)
        if steered or sizing.instances(loaded) == sizing.instances(part):
            # Triton's config names this node's GPUs; the model's own holds for any node.
            loaded = replace(loaded, groups=part.groups, engine=part.engine or loaded.engine)
        usage = []
        with suppress(ServerError):  # Triton can be built without statistics.
            usage = [e for each in await self._triton.statistics(name) for e in each.memory_usage]
        # Triton's figure for host memory covers only CUDA's allocations, so it is not used.
        gpu_bytes = sum(entry.byte_size for entry in usage if entry.type == "GPU")
        each_bytes = gpu_bytes // max(sum(sizing.instances(loaded).per_gpu), 1)
        return replace(
            loaded,
            version_numbers=versions,
            measured_gpu_bytes=max(each_bytes, part.measured_gpu_bytes),
        )


def lasting(cause: str) -> bool:
    """Tells whether the same files must fail again. That ends a wait, but not the retries."""
    return _LASTING.search(cause) is not None


def _tidy(cause: str) -> str:
    """Returns the cause as one line, without the traceback or Triton's preamble."""
    cause = cause.split("\n\nAt:")[0]
    cause = re.sub(
        r"^load failed for model '[^']*': version \d+ is at UNAVAILABLE state: ", "", cause
    )
    cause = " ".join(cause.removeprefix("Internal: ").split()).rstrip("; ")
    cause = _CPP_PLACE.sub(" ", cause)
    hint = next((hint for pattern, hint in _HINTS.items() if re.match(pattern, cause)), "")
    return humanize.shortened(cause, _CAUSE_LENGTH) + hint
