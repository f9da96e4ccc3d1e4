"""The status page."""

from aiohttp import web

from sidecar.admin.rights import Rights
from sidecar.admin.specs import Specs
from sidecar.store.events import Events
from sidecar.store.view import View


def routes(view: View, events: Events, specs: Specs, rights: Rights) -> list[web.RouteDef]:
    return []
