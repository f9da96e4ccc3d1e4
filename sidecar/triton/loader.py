"""Loads and unloads the parts of a copy as one, and asks Triton what they came to."""

import asyncio
import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace

from mesh import gpus, humanize
from mesh.fleet import Slot
from mesh.footprint import Sizing
from mesh.state import Part, Revision, Role
from sidecar.triton import config
from sidecar.triton.control import Loaded, Triton, TritonAway, TritonError
from sidecar.triton.names import for_client, triton_name

_CAUSE_LENGTH = 600
# A backend or a package that this Triton lacks, a config that it refuses, and broken Python.
_LASTING = re.compile(
    r"unable to find backend library|failed to poll|^Invalid argument: "
    r"|^(ModuleNotFound|Syntax|Indentation|Tab)Error: |has no attribute 'TritonPythonModel'"
)


class Loader:
    def __init__(self, triton: Triton) -> None:
        self._triton = triton
        self._callers: defaultdict[str, set[Slot]] = defaultdict(set)  # Of each helper.
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    def claim(self, model: str, revision: Revision) -> None:
        for part in _of(revision, Role.HELPER):
            self._callers[part.name].add((model, revision.id))

    def disclaim(self, model: str, revision: Revision) -> None:
        for part in _of(revision, Role.HELPER):
            self._callers[part.name].discard((model, revision.id))

    async def load(self, model: str, revision: Revision) -> None:
        self.claim(model, revision)
        try:
            for part in _of(revision, Role.HELPER):
                async with self._locks[part.name]:
                    await self._load_once(part.name)
            # An ensemble brings its steps with it.
            await self._load_once(triton_name(model, revision, revision.parts[0]))
        except TritonAway:
            raise
        except TritonError as error:
            raise TritonError(_tidy(for_client(str(error), model, revision.id))) from None

    async def outlast_load(self, model: str, revision: Revision) -> None:
        """For a load that an earlier sidecar began."""
        names = [triton_name(model, revision, part) for part in revision.parts]
        while True:
            with suppress(TritonError):
                if Loaded.LOADING not in map((await self._triton.index()).get, names):
                    return
            await asyncio.sleep(0.5)

    async def unload(self, model: str, revision: Revision, broken: bool) -> None:
        for part in (*_of(revision, Role.MAIN), *_of(revision, Role.STEP)):
            await self._triton.unload(triton_name(model, revision, part), broken)
        await self.release_helpers(model, revision)
        for part in _of(revision, Role.HELPER):
            await self._triton.await_unloaded(part.name, broken)

    async def release_helpers(self, model: str, revision: Revision) -> None:
        """Begin to unload those that no other copy calls."""
        self.disclaim(model, revision)
        for part in _of(revision, Role.HELPER):
            async with self._locks[part.name]:
                if not self._callers[part.name]:
                    await self._triton.ask_to_unload(part.name)

    async def corrected(self, sizing: Sizing, revision: Revision) -> tuple[Part, ...]:
        """The parts as Triton loaded them, or nothing if the inspection had them right."""
        parts = tuple([await self._correct(sizing, revision, part) for part in revision.parts])
        return parts if parts != revision.parts else ()

    async def _load_once(self, name: str) -> None:
        # Loading a loaded Python model would reload it.
        if (await self._triton.index()).get(name) is not Loaded.READY:
            await self._triton.load(name)

    async def _correct(self, sizing: Sizing, revision: Revision, part: Part) -> Part:
        name = triton_name(sizing.spec.name, revision, part)
        versions = await self._triton.versions(name)
        loaded = config.as_loaded(part, await self._triton.config(name), len(versions))
        steered = gpus.steering(part, revision.parts, sizing.asked)
        if steered or sizing.instances(loaded) == sizing.instances(part):
            # Triton's config names this node's GPUs; the model's own holds for any node.
            loaded = replace(loaded, groups=part.groups, engine=part.engine or loaded.engine)
        usage = []
        with suppress(TritonError):  # Triton can be built without statistics.
            usage = [e for each in await self._triton.statistics(name) for e in each.memory_usage]
        # Its figure for the host is only what CUDA has allocated there, so that is not used.
        gpu_bytes = sum(entry.byte_size for entry in usage if entry.type == "GPU")
        each_bytes = gpu_bytes // max(sum(sizing.instances(loaded).per_gpu), 1)
        return replace(
            loaded,
            version_numbers=versions,
            measured_gpu_bytes=max(each_bytes, part.measured_gpu_bytes),
        )


def lasting(cause: str) -> bool:
    """Whether the same files must fail in this way again. It only ends a wait: tries go on."""
    return _LASTING.search(cause) is not None


def _of(revision: Revision, role: Role) -> list[Part]:
    return [part for part in revision.parts if part.role is role]


def _tidy(cause: str) -> str:
    """One line, without the traceback or Triton's preamble."""
    cause = cause.split("\n\nAt:")[0]
    cause = re.sub(
        r"^load failed for model '[^']*': version \d+ is at UNAVAILABLE state: ", "", cause
    )
    cause = " ".join(cause.removeprefix("Internal: ").split()).rstrip(";")
    return humanize.shortened(cause, _CAUSE_LENGTH)
