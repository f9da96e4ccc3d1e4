"""Posts samples to the sink, as the CloudEvents of KServe's logger (its pkg/logger/worker.go).

No request waits for anything here. An event is tried once, as in KServe, and then counted.
"""

import asyncio
import base64
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from functools import partial
from urllib.parse import quote

import aiohttp
from prometheus_client import CollectorRegistry, Counter, Gauge
from yarl import URL

from mesh.fleet import Fleet
from mesh.ownership import NAMESPACE_LABEL
from mesh.traffic.limits import SMALL_BYTES
from mesh.traffic.payloads import LEAST_BYTES, SENDERS, Origin, PayloadQueue
from sidecar.base.concurrency import Pulse
from sidecar.base.log import log
from sidecar.ports.payloads import bodies
from sidecar.ports.payloads.sampling import Form, Payload, Sample, SampledAdmission
from sidecar.ports.rest.gateway import in_pieces

_TYPE = "org.kubeflow.serving.inference"
_REASONS = ("full", "too_large", "unreadable", "unreachable", "rejected")
_TIMEOUT_S = 10.0
_IDLE_S = 1.0  # Servers close an idle connection later than this, so none is reused as it closes.
_PAUSE_S = 0.5  # After a failure, so that a dead sink costs few conversions.
_FLUSH_S = 2.0
_RECENT_S = 60.0
_LONGEST_ID = 256


class Sink:
    def __init__(
        self, url: URL, node_id: str, mesh: str, fleet: Fleet, registry: CollectorRegistry
    ) -> None:
        self.admission = partial(SampledAdmission, self)
        self.origin = str(url.origin())  # The user, the path and the query may all be secrets.
        self._node_id, self._mesh, self._fleet = node_id, mesh, fleet
        # aiohttp would take the login from the URL itself, but only if it is Latin-1.
        login = base64.b64encode(f"{url.user or ''}:{url.password or ''}".encode()).decode()
        self._login = {"Authorization": f"Basic {login}"} if url.user or url.password else {}
        self._url = url.with_user(None)
        self._queue: PayloadQueue[Sample] = PayloadQueue()
        self._changed, self._emptied = Pulse(), Pulse()
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="payloads")
        self._failure, self._failed_at, self._is_failing = "", 0.0, False
        self._quiet_until = 0.0  # The log has one failure a minute.
        name = "triton_mesh_payload"
        self._sent = Counter(f"{name}_events_sent", "Taken by the sink.", registry=registry)
        self._dropped = Counter(f"{name}_events_dropped", "By why.", ["reason"], registry=registry)
        for reason in _REASONS:
            self._dropped.labels(reason)
        queued = Gauge(f"{name}_queue_bytes", "Payloads that await the sink.", registry=registry)
        queued.set_function(lambda: self._queue.held_bytes)

    def submit(self, sample: Sample) -> None:
        payloads = list(filter(None, (sample.request, sample.reply)))
        spec = self._fleet.specs.get(sample.model)
        origin = Origin(sample.model, spec.owner if spec else "")
        if self._queue.add(origin, sample, sum(each.kept_bytes for each in payloads)):
            self._changed.fire()
        else:
            self._drop_as_full(len(payloads))

    def resize(self, origin: Origin, held_bytes: int, size_bytes: int) -> bool:
        self._queue.release(origin, held_bytes)
        if size_bytes and not self._queue.hold(origin, size_bytes):
            self._drop_as_full(2)
            return False
        return True

    async def run(self) -> None:
        session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(keepalive_timeout=_IDLE_S),
            timeout=aiohttp.ClientTimeout(_TIMEOUT_S),
            cookie_jar=aiohttp.DummyCookieJar(),
        )
        try:
            async with session, asyncio.TaskGroup() as senders:
                for _ in range(SENDERS):
                    senders.create_task(self._send_each(session))
        finally:
            self._thread.shutdown(wait=False, cancel_futures=True)

    async def flush(self) -> None:
        if not await self._emptied.until(lambda: not self._queue, _FLUSH_S):
            log.warning("exiting with payloads that the sink has not taken", calls=len(self._queue))

    async def examine(self) -> tuple[bool, str]:
        """Returns whether the sink works now, and what has gone wrong with it lately."""
        try:
            _, writer = await asyncio.open_connection(self._url.raw_host, self._url.port)
        except OSError as error:
            return False, f"{self.origin} cannot be reached: {error.strerror or 'no route'}"
        writer.close()
        if self._failure and time.monotonic() < self._failed_at + _RECENT_S:
            return not self._is_failing, self._failure
        return True, ""

    async def _send_each(self, session: aiohttp.ClientSession) -> None:
        while True:
            if (taken := self._queue.take()) is None:
                await self._changed.wait()
                continue
            origin, sample, size_bytes = taken
            try:
                await self._send(session, origin, sample)
            except Exception:  # A payload must not be able to stop the node.
                self._dropped.labels("unreadable").inc()
                log.exception("cannot log a payload", model=origin.model)
            del taken, sample
            self._queue.done(origin, size_bytes)
            self._emptied.fire()

    async def _send(self, session: aiohttp.ClientSession, origin: Origin, sample: Sample) -> None:
        shared, is_reachable = self._attributes(sample), True
        events = (
            ("request", sample.request, sample.began_at),
            ("response", sample.reply, sample.ended_at),
        )
        for kind, payload, at in events:
            if payload and not is_reachable:
                self._dropped.labels("unreachable").inc()
            elif payload:
                own = {"type": f"{_TYPE}.{kind}", "time": _rfc3339(at)}
                is_reachable = await self._send_event(session, origin, shared | own, payload)
        if not is_reachable:
            await asyncio.sleep(_PAUSE_S)

    async def _send_event(
        self,
        session: aiohttp.ClientSession,
        origin: Origin,
        attributes: dict[str, str],
        payload: Payload,
    ) -> bool:
        """Returns False if the sink has been tried, and has not answered."""
        if (body := await self._body(payload)) is None:
            return True
        size_bytes = len(body) if len(body) > LEAST_BYTES else 0
        if not self._queue.hold_body(origin, size_bytes):
            self._drop_as_full(1)
            return True
        attributes = attributes | {"recordedtime": _rfc3339(time.time())}
        headers = {f"Ce-{name.capitalize()}": value for name, value in attributes.items()}
        is_json = payload.form is not Form.EVENTS
        headers["Content-Type"] = "application/json" if is_json else "text/event-stream"
        try:
            return await self._post(session, headers, body)
        finally:
            self._queue.release(origin, size_bytes)

    async def _body(self, payload: Payload) -> bytes | None:
        try:
            return await asyncio.get_running_loop().run_in_executor(
                self._thread, bodies.of, payload
            )
        except bodies.Unloggable as error:
            self._dropped.labels(error.reason).inc()
            return None

    async def _post(
        self, session: aiohttp.ClientSession, headers: dict[str, str], body: bytes
    ) -> bool:
        """Returns whether the sink has answered. aiohttp's errors quote the URL, so only their
        kind is told. A redirect is not followed, as it could take the payload anywhere."""
        headers = headers | self._login | {"Content-Length": str(len(body))}
        data = body if len(body) <= SMALL_BYTES else in_pieces(body)
        try:
            request = session.post(self._url, data=data, headers=headers, allow_redirects=False)
            async with request as reply:
                async for _ in reply.content.iter_any():
                    pass  # A connection can be used again only if the reply has been read.
        except (aiohttp.ClientError, TimeoutError) as error:
            self._fail("unreachable", f"has not answered: {type(error).__name__}")
            return False
        if 200 <= reply.status < 300:
            self._sent.inc()
            self._is_failing = False
        else:
            self._fail("rejected", f"has answered {reply.status} to a {headers['Ce-Type']}")
        return True

    def _drop_as_full(self, events: int) -> None:
        self._dropped.labels("full").inc(events)
        self._note_trouble("does not keep up, so the queue is full")

    def _fail(self, reason: str, what: str) -> None:
        self._dropped.labels(reason).inc()
        self._is_failing = True
        self._note_trouble(what)

    def _note_trouble(self, what: str) -> None:
        now, failure = time.monotonic(), f"{self.origin} {what}"
        if now >= self._quiet_until:
            self._quiet_until = now + _RECENT_S
            log.warning("dropping payloads", cause=failure)
        self._failure, self._failed_at = failure, now

    def _attributes(self, sample: Sample) -> dict[str, str]:
        """Returns what both events share. KServe has all of these but the last two."""
        spec, status = self._fleet.specs.get(sample.model), self._fleet.status(sample.model)
        labels = dict(label.split("=", 1) for label in spec.labels) if spec else {}
        on_trial = status and status.serving and status.target and status.target.id
        is_canary = spec and spec.canary_percent and on_trial == sample.revision
        given_id = sample.given_id
        is_usable = (
            0 < len(given_id) <= _LONGEST_ID and given_id.isascii() and given_id.isprintable()
        )
        ours = {"revision": sample.revision, "owner": quote(spec.owner) if spec else ""}
        return {
            "specversion": "1.0",
            "id": given_id if is_usable else str(uuid.uuid4()),
            "source": self._node_id,
            "inferenceservicename": sample.model,
            "namespace": quote(labels.get(NAMESPACE_LABEL, self._mesh)),
            "component": "predictor",
            "endpoint": "canary" if is_canary else "default",
            "metadata": "{}",
            **{name: value for name, value in ours.items() if value},
        }


def _rfc3339(at: float) -> str:
    return datetime.fromtimestamp(at, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
