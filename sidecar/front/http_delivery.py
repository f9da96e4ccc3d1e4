"""Delivers an HTTP request in the form that each copy takes. A canary may be on another runtime."""

from dataclasses import replace

from mesh.traffic import arrival
from mesh.traffic.limits import Claim
from sidecar.front.delivery import Delivery
from sidecar.front.router import Router
from sidecar.protocols.calls import passed_http
from sidecar.protocols.calls.call import Attempt, Call
from sidecar.protocols.calls.outcomes import Pieces, Receiver, Trailers, Work
from sidecar.protocols.calls.passed_http import HttpCall, NeedsTranslation


def deliver_http(router: Router, call: HttpCall, receiver: Receiver) -> Work:
    route = router.routes.get(call.model)
    request = router.request(call.translated or call, route)
    claim = Claim(
        router.limits.in_flight, call.model, len(call.payload) + call.held_bytes, call.caller
    )
    delivery = HttpDelivery(router, call, claim, receiver).route(request)
    if route and route.shadow_percent and call.method == passed_http.INFER:
        if shadowed := _form_for(router, call, route.latest):
            router.shadows.send(shadowed, route)
    return delivery


class HttpDelivery(Delivery):
    method = ""  # That of the form which the latest copy was offered.

    def answered(
        self, reply: bytes, rest: Pieces = (), load: int | None = None, _: Trailers = ()
    ) -> None:
        if failure := passed_http.failure_in(self.method, reply, *rest):
            self._fail(failure)
        else:
            super().answered(reply, rest, load)

    def _offer(self, attempt: Attempt) -> Work:
        given, revision, serving = attempt.call, attempt.holder.revision, self.router.serving
        assert isinstance(given, HttpCall)
        if (call := _form_for(self.router, given, revision)) is None:
            if given.is_untranslatable:
                serving.referee.note_untranslatable(given, revision)
            raise NeedsTranslation
        if call is given.translated and given.method == passed_http.INFER:
            serving.note_message(self.model, revision, built=True)
        self.method = call.method
        return super()._offer(replace(attempt, call=call))


def _form_for(router: Router, call: HttpCall, revision: str) -> Call | None:
    takes_http = arrival.takes_http(router.node.fleet, call.model, revision)
    return call if takes_http else call.translated
