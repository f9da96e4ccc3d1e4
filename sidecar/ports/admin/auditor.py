"""Finds out who is asking for a change, and sees to it that the outcome is recorded.

A change of a spec or an owner is recorded by the writer, in the change's own transaction. Refusals
and the changes that store nothing are recorded here, and written a moment later.
"""

import asyncio
import hmac
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from grpc import StatusCode

from mesh.events import audit
from mesh.events.audit import Actor, AuditedCall, Door, Token, cleaned
from sidecar.protocols.calls.claims import Claims
from sidecar.protocols.calls.envelope import Envelope, host_of
from sidecar.protocols.calls.errors import CallError
from sidecar.protocols.calls.rights import Rights
from sidecar.records import auditing
from sidecar.records.view import View

_LOADS = {"RepositoryModelLoad": "load", "RepositoryModelUnload": "unload"}
_UNCLAIMED = Claims()


class InvalidSpec(CallError):
    def __init__(self, details: str, summary: str) -> None:
        """Unlike the `details`, the `summary` quotes none of the spec's values."""
        super().__init__(StatusCode.INVALID_ARGUMENT, details)
        self.summary = summary


class Auditor:
    def __init__(self, node_id: str, view: View, rights: Rights) -> None:
        self._node_id, self._view, self._rights = node_id, view, rights

    def call(
        self,
        act: str,
        authorization: str,
        address: str,
        via: Door,
        claims: Claims = _UNCLAIMED,
        **subjects: Any,
    ) -> AuditedCall:
        """`subjects` are the fields of `AuditedCall` that say what is to change."""
        caller, secret = self._rights.caller(authorization), authorization.removeprefix("Bearer ")
        token = Token.WRONG if authorization else Token.NONE
        if caller.is_admin or caller.owner:
            token = Token.ADMIN if caller.is_admin else Token.OWNER
        elif self._rights.is_inference_token(authorization):
            token = Token.INFERENCE
        owner, fingerprint = cleaned(caller.owner), caller.owner and self._fingerprint(secret)
        user, program = cleaned(claims.user, secret), cleaned(claims.program, secret)
        actor = Actor(token, owner, fingerprint, address, via, self._node_id, user, program)
        return AuditedCall(actor, act, secret=secret, **subjects)

    def load_call(self, envelope: Envelope, *models: str) -> AuditedCall:
        act, address = _LOADS[envelope.method], host_of(envelope.peer)
        return self.call(act, envelope.authorization, address, Door.TRITON_API, models=models)

    def turned_away(self, envelope: Envelope, error: CallError) -> None:
        """Takes any call to Triton's service that was refused before it began."""
        if envelope.method in _LOADS:
            self.refused(self.load_call(envelope), error)

    @contextmanager
    def recording(self, call: AuditedCall) -> Iterator[None]:
        """Records the writes that the block makes as this call's, and also its failure."""
        before = auditing.CALL.set(call)
        try:
            yield
        except CallError as error:
            self.refused(call, error)
            raise
        except asyncio.CancelledError:
            if call.is_in_doubt or not call.changes:
                details = "the caller did not wait for the outcome, so it may have been made"
                self.refused(call, CallError(StatusCode.CANCELLED, details))
            raise
        except Exception as error:  # Its text could hold anything.
            self._note(call, f"the sidecar failed: {type(error).__name__}", "INTERNAL")
            raise
        finally:
            auditing.CALL.reset(before)

    def made(self) -> None:
        """Records that the call under `recording` has made a change that stores nothing."""
        if call := auditing.CALL.get():
            call.changes[call.act] += 1
            self._note(call, "", "")

    def refused(self, call: AuditedCall, error: CallError) -> None:
        detail = error.details
        if error.code is StatusCode.INVALID_ARGUMENT:  # Such an error may quote a misplaced secret.
            detail = error.summary if isinstance(error, InvalidSpec) else "the request is invalid"
        self._note(call, detail, error.code.name)

    def _note(self, call: AuditedCall, detail: str, refused: str) -> None:
        records = audit.of_call(call, self._view.fleet, time.time(), detail, refused)
        auditing.log_each(filter(self._view.audit.waiting.add, records))

    def _fingerprint(self, token: str) -> str:
        """A guess at the token can be tried only with the mesh's id, which is only in etcd. Even
        then, one guess in 65,536 fits."""
        key = self._view.mesh_id
        return hmac.digest(key, token.encode(errors="replace"), "sha256")[:2].hex() if key else ""
