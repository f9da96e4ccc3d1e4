"""The gRPC port, on either transport."""

from sidecar.calls import caller
from sidecar.front.service import Service
from sidecar.front.shutdown import GracefulShutdown
from sidecar.grpc_port import server
from sidecar.relay.listener import Listener
from sidecar.settings import Address, Settings, Transport

_LOOPBACK = "127.0.0.1"


class Port:
    def __init__(
        self,
        settings: Settings,
        service: Service,
        health: server.Health,
        shutdown: GracefulShutdown,
    ) -> None:
        self._settings, limits = settings, settings.limits
        relayed = settings.transport is Transport.RELAY
        self._relay = None
        if relayed:
            self._relay = Listener(service, shutdown, limits.request_bytes, limits.connection_age_s)
        self.grpc = server.create(
            service,
            health,
            shutdown,
            limits.message_bytes,
            0 if relayed else limits.connection_age_s,
            [caller.RelayOnly()] if relayed else [],
        )

    async def open(self) -> None:
        """Raises `OSError` if the address cannot be had."""
        listen, tls = self._settings.listen, self._settings.tls
        client_auth = self._settings.tls_client_auth
        try:
            if self._relay:
                inner = Address(_LOOPBACK, self.grpc.add_insecure_port(f"{_LOOPBACK}:0"))
            elif tls:
                self.grpc.add_secure_port(str(listen), tls.for_server(client_auth))
            else:
                self.grpc.add_insecure_port(str(listen))
        except RuntimeError:
            raise OSError(0, "it is in use, or is not this host's") from None
        await self.grpc.start()
        if self._relay:
            await self._relay.open(listen, inner, tls.for_http(client_auth, "h2") if tls else None)

    async def run(self) -> None:
        if self._relay:
            await self._relay.run()

    async def stop(self, grace_s: float) -> None:
        """Send GOAWAY, and give the calls in flight so long to end."""
        if self._relay:
            await self._relay.stop(grace_s)
        await self.grpc.stop(0 if self._relay else grace_s)
