"""The ways in which a model server can fail the node."""

from mesh.state import Problem


class ServerError(Exception):
    """The server has answered with an error."""


class ServerAway(ServerError):
    """The server has not answered, or has lost what it had loaded."""

    def __init__(self, cause: str, timed_out: bool = False) -> None:
        super().__init__(cause)
        self.timed_out = timed_out


class Misconfigured(ServerError):
    """The server was not started as the mesh needs it."""

    def __init__(self, finding: str, remedy: str = "") -> None:
        super().__init__(finding)
        self.remedy = remedy


class LoadFailed(ServerError):
    """A model has failed to load. `in_full` may have a traceback, and is for its owner's logs."""

    def __init__(self, problem: Problem, in_full: str) -> None:
        super().__init__(problem.cause)
        self.problem, self.in_full = problem, in_full
