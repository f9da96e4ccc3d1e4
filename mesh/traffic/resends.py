"""When a request whose connection broke under it may be sent to another copy.

It may be what broke it. A request that crashes Triton must not be carried round the fleet, and a
fleet in trouble must not be sent everything twice.

A generation whose copy `has_written` some of its text was not fatal on arrival. It is suspended
only by another like it, so a prompt that kills at once does not end the answers beside it.
"""

# The header of a request that is sent again. See `mesh.killers` for what its holder makes of it.
RESENT = ("x-triton-mesh-resent", "1")
RESERVE = 512.0  # Enough for all that is in flight to one node when it dies.
EARNED_PER_REQUEST = 0.2
EARNED_PER_SECOND = 5.0
SUSPENDED_S = 300.0


class Resends:
    def __init__(self) -> None:
        self._balance, self._counted_at = RESERVE, 0.0
        self._suspended_until: dict[tuple[str, bool], float] = {}

    def note_request(self) -> None:
        if self._balance < RESERVE:
            self._balance = min(self._balance + EARNED_PER_REQUEST, RESERVE)

    def note_second_break(self, model: str, now: float, has_written: bool = False) -> None:
        """One request has now been inside two Tritons as they died."""
        current = {key: until for key, until in self._suspended_until.items() if until > now}
        self._suspended_until = {**current, (model, has_written): now + SUSPENDED_S}

    def spend(self, model: str, now: float, has_written: bool = False) -> str:
        """Takes one resend from the budget. Returns why the request may not be sent again, if
        so."""
        if now < self._suspended_until.get((model, has_written), 0.0):
            return f"requests for {model} have crashed two servers"
        earned = (now - self._counted_at) * EARNED_PER_SECOND
        self._balance, self._counted_at = min(self._balance + earned, RESERVE), now
        if self._balance < 1:
            return "too many requests have been of late"
        self._balance -= 1
        return ""
