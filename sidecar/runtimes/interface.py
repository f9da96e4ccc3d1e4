"""All that a node asks of its model server. Any call may raise `ServerError`."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Iterable
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple, Protocol

from mesh.footprint import Sizing
from mesh.node.examiner import Executions
from mesh.node.fair_queue import QueuePolicy
from mesh.node.local_copy import LocalCopy
from mesh.node.memory_watch import Sample
from mesh.state import Node, Part
from mesh.traffic.diagnosis import Evidence, Suspicion
from sidecar.base.address import Address
from sidecar.protocols.grpc.endpoint import Flusher
from sidecar.protocols.grpc.link import Link
from sidecar.runtimes.repository import Repository
from sidecar.runtimes.sharing import Hold
from sidecar.storage.packages.index import Interpreter

ANSWER_S = 2.0  # For a question that a caller waits on.


class Loaded(StrEnum):
    """The states in which a model holds memory."""

    READY = "READY"
    LOADING = "LOADING"
    UNLOADING = "UNLOADING"


class Server(NamedTuple):
    version: str
    processes: int = 0  # See `Node.processes`.


class Loader(Protocol):
    """Loads and unloads the parts of a copy together."""

    async def load(self, hold: Hold) -> None:
        """Raises `LoadFailed`, or `ServerAway` if the server has died meanwhile."""

    async def renew(self, hold: Hold) -> None:
        """Starts a loaded copy's processes anew. The old ones serve until the new ones do, and on
        if this raises `ServerError`."""

    async def outlast_load(self, hold: Hold) -> None:
        """Waits for the end of a load that an earlier run of the sidecar began."""

    async def unload(self, hold: Hold, broken: bool) -> None:
        """Returns once the memory of the parts that no other copy uses is free."""

    async def release_helpers(self, hold: Hold) -> None:
        """Begins to unload the helpers that no other copy calls."""

    async def corrected(self, sizing: Sizing, hold: Hold) -> tuple[Part, ...]:
        """Returns the parts as they were loaded, or none if the inspection was right."""


class Memory(Protocol):
    """Measures the server's processes and GPUs."""

    async def limit_bytes(self) -> int:
        """Returns the default for `--memory`."""

    async def sample(self, with_gpus: bool) -> Sample: ...

    def forget(self) -> None:
        """The server has died, and the next may have other processes."""

    @property
    def output(self) -> Path | None:
        """The server's standard output, if its process can be seen."""


class Checks(ABC):
    """The questions about one copy that check what its requests suggest. A server that cannot
    answer one keeps the default, which confirms nothing."""

    next_process_check: asyncio.Task[None] | None = None  # One that has yet to begin.
    longest_wait_s = 0.0  # Of the requests whose errors that check is for.
    has_lost_a_process = False

    @abstractmethod
    async def serving(self) -> Evidence:
        """Whether the server is live and has the copy. It returns within `ANSWER_S`."""

    @abstractmethod
    async def executions(self) -> Executions: ...

    async def queue_policy(self) -> QueuePolicy:
        return QueuePolicy()

    async def queue_limit(self) -> int:
        """The shortest of the queues that the server bounds for this copy, or 0."""
        return 0

    async def has_priorities(self) -> bool:
        """Whether later requests may keep an earlier one in the queue for ever."""
        return False

    async def process_died(self) -> bool:
        """Whether one of the model's own processes has died."""
        return False

    async def engine_died(self) -> bool:
        return False

    async def all_ready(self) -> bool:
        """Whether each of the model's own processes is ready."""
        return True

    async def disregard_history(self) -> None:
        """Leaves out the failures from before this copy was adopted or shared."""
        return


class Runtime(Protocol):
    @property
    def name(self) -> str:
        """The server's name, for people."""

    @property
    def address(self) -> Address:
        """Its gRPC port, which takes the requests."""

    @property
    def metrics(self) -> Address | None: ...

    @property
    def repository(self) -> Repository: ...

    @property
    def loader(self) -> Loader: ...

    @property
    def memory(self) -> Memory: ...

    @property
    def config_name(self) -> str:
        """The variant of `config.pbtxt` that the server reads, if any."""

    @property
    def is_wedged(self) -> bool:
        """Whether the server passes its own liveness probe, but only a restart will help it."""

    def link(self, flusher: Flusher, max_message_bytes: int) -> Link:
        """Returns the link for the request path, on which the server has all of Triton's calls."""

    async def connect(self) -> Server:
        """Checks that the server is up, and that it is set up for the mesh."""

    async def probe(self, timeout_s: float) -> None:
        """Raises unless the server is alive."""

    async def disturbed(self) -> None:
        """Returns at the next sign that the server may have died."""

    async def close(self) -> None: ...

    async def formats(self) -> tuple[str, ...]:
        """Returns the formats that it serves, or none if that cannot be told."""

    async def interpreter(self) -> Interpreter:
        """Describes the Python that runs its models' code. It may take seconds."""

    async def index(self) -> dict[str, Loaded | None]:
        """Returns each model's state. One that holds no memory is None or absent."""

    def checks(self, local: LocalCopy) -> Checks: ...

    def suspicion(self, text: str, may_be_refusal: bool, parts: Iterable[Part]) -> Suspicion | None:
        """Says what a request's error may mean. See `mesh.traffic.diagnosis`."""

    def of_models(self, line: str, only: str) -> str:
        """Returns a line of the server's output if it may concern the model `only`, or else ""."""

    async def examine(self) -> str:
        """Describes the server's set-up for `doctor`, or raises `Misconfigured`."""

    async def examine_formats(self, node: Node) -> str:
        """Does the same for its formats."""
