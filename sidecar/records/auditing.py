"""Tells the writer whose call it is writing for, and puts each audit record in the log."""

from collections.abc import Iterable, Mapping
from contextvars import ContextVar

from mesh import humanize
from mesh.events.audit import AuditedCall, AuditRecord
from sidecar.base.log import log

# The call that the present task serves. `sidecar.ports.admin.auditor` sets it.
CALL: ContextVar[AuditedCall | None] = ContextVar("audited call", default=None)


def log_each(records: Iterable[AuditRecord]) -> None:
    for record in records:
        fields = {name: getattr(record, name) for name in record.__slots__}
        actor = {name: str(getattr(record.actor, name)) for name in record.actor.__slots__}
        fields |= {"act": str(record.act), "at": humanize.moment(record.at), "actor": _given(actor)}
        (log.warning if record.refused else log.info)("audit", **_given(fields))


def _given(fields: Mapping[str, object]) -> dict[str, object]:
    return {name: value for name, value in fields.items() if value}
