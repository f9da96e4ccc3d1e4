"""Models that misbehave, as faults for `chaos`. Each returns once its model has done its worst."""

from contextlib import suppress
from itertools import count

from tritonclient.utils import InferenceServerException

from mesh.spec import RetryPolicy
from sidecar.admin.client import AdminError
from sidecar.local import traffic
from sidecar.local.process import wait_until
from tests.support.controlled_models import ControlledModel

_TWICE = RetryPolicy(attempts=2, backoff_s=0.2)
_PATIENCE_S = 120


class HostileModels:
    def __init__(self, folder, server):
        self._folder, self._server, self._numbers = folder, server, count()

    def crash_at_load(self, entry):
        model = self._new()
        model.switch_on("kill-triton")
        self._apply(entry, model.spec(copies=2, retry=_TWICE), "failed", "blocked")
        self._delete(entry, model)

    def crash_on_request(self, entry):
        model = self._new()
        self._apply(entry, model.spec(), "ready")
        wait_until(
            lambda: self._ask(entry, model, 3, crash_triton=True) or model.journal("crashes")
        )
        self._delete(entry, model)

    def hang_in_initialize(self, entry):
        model = self._new()
        model.switch_on("hold-loads")
        self._apply(entry, model.spec(retry=RetryPolicy(attempts=1)), "failed", "blocked")
        self._delete(entry, model)

    def hang_in_execute(self, entry):
        """Until the copy has been replaced, and the model answers again."""
        model = self._new()
        self._apply(entry, model.spec(copies=2), "ready")
        wait_until(lambda: self._ask(entry, model, 0.3, freeze=True) or model.journal("freezes"))
        wait_until(
            lambda: self._ask(entry, model, 0.3) and len(model.journal("loads")) > 2, _PATIENCE_S
        )
        self._delete(entry, model)

    def hang_in_finalize(self, entry):
        model = self._new()
        model.switch_on("hold-unloads")
        self._apply(entry, model.spec(), "ready")
        self._delete(entry, model)

    def endless_download(self, entry):
        model = self._new()
        source = self._server.offer_file(model.write())
        self._apply(entry, model.spec(source=source, retry=RetryPolicy(attempts=1)), "failed")
        self._delete(entry, model)

    def _new(self):
        return ControlledModel(self._folder, f"hostile-{next(self._numbers)}")

    def _apply(self, entry, spec, *states):
        def settled(admin):
            admin.apply([spec])
            return admin.status(spec.name)[0].state in states

        insist(entry, settled)

    def _delete(self, entry, model):
        def gone(admin):
            with suppress(AdminError):
                admin.change("Delete", model.name)
            return model.name not in [report.name for report in admin.status()]

        insist(entry, gone)

    def _ask(self, entry, model, timeout_s, **parameters):
        with suppress(InferenceServerException), traffic.client(entry.address) as client:
            return traffic.ask(client, model.name, timeout_s=timeout_s, parameters=parameters)
        return ""


def insist(entry, attempt):
    """Until `attempt` returns something true. The other fault of a pair may be in etcd."""

    def succeeds():
        with suppress(AdminError), entry.admin() as admin:
            return attempt(admin)
        return False

    wait_until(succeeds, _PATIENCE_S, every_s=0.2)
