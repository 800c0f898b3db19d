"""The proxy path: from a client's request to its call, and from there to the relay."""

from gateway.config.load import Config
from gateway.continuation.driver import continuation_of
from gateway.guards.buffers import Buffer, BufferPool
from gateway.model.codes import Refusal, own_failure
from gateway.model.failure import Failure
from gateway.relay.acquire import acquire
from gateway.relay.client import Client
from gateway.relay.delivery import Delivery
from gateway.relay.resources import Resources
from gateway.relay.snapshot import Snapshot
from gateway.server.access import Access
from gateway.server.intake import Intake
from gateway.server.models import merge_model_lists
from gateway.telemetry.hub import Telemetry
from gateway.telemetry.record import CLIENT_LEFT, Record
from gateway.telemetry.route_state import RouteState
from gateway.upstream.contract import Transport

_SHUTTING_DOWN = own_failure("shutting_down", "the gateway is stopping; GATEWAY_DRAIN_TIMEOUT is how long it waits")


class Proxy:
    def __init__(self, config: Config, transport: Transport, buffers: BufferPool, telemetry: Telemetry) -> None:
        self.buffers = buffers
        self.resources = Resources(transport, buffers)
        self.telemetry = telemetry
        self._adopt(Snapshot(config))
        self.running: set[Delivery] = set()
        self.is_ready = self.accepts_requests = True

    @property
    def config(self) -> Config:
        return self.snapshot.config

    def reconfigure(self, config: Config) -> None:
        """Running requests finish on the settings that they began with."""
        self._adopt(Snapshot(config, self.snapshot))

    def _adopt(self, snapshot: Snapshot) -> None:
        self.snapshot, self.access = snapshot, Access(config := snapshot.config)
        self.buffers.limit_bytes = config.process.max_buffered_bytes
        self.buffers.buffer_limit_bytes = config.process.max_body_bytes

    def route_states(self) -> dict[str, RouteState]:
        return self.snapshot.route_states(self.resources.timers.loop.time())

    def end_running_requests(self) -> None:
        for delivery in self.running:
            delivery.interrupt(_SHUTTING_DOWN)
        for scout in list(self.resources.scouts):
            scout.close()

    async def serve(self, client: Client, overload: str | None = None) -> None:
        """*overload* says why the process can take no new work."""
        loop = self.resources.timers.loop
        intake = Intake(client, self.snapshot)
        dialect, now = intake.dialect, loop.time()
        record = Record(client.method, dialect.name, now, dialect.operation)
        delivery = Delivery(client, record, dialect, self.resources, now)
        buffer = Buffer(self.buffers)
        self.running.add(delivery)
        delivery.trace = self.telemetry.begin(record, intake.headers)
        try:
            await delivery.run(self._answer(client, intake, delivery, buffer, overload))
        finally:
            self.running.remove(delivery)
            buffer.resize(0)
            record.ended_at = loop.time()
            self.telemetry.end(record)

    async def _answer(
        self, client: Client, intake: Intake, delivery: Delivery, buffer: Buffer, overload: str | None
    ) -> Failure | None:
        if client.is_lost:
            return CLIENT_LEFT
        if not self.accepts_requests:
            raise Refusal("shutting_down", "the gateway is stopping")
        intake.authenticate(self.access, delivery.record)
        if len(self.running) > (limit := self.config.process.max_in_flight):
            overload = f"{limit} requests are in flight; GATEWAY_MAX_IN_FLIGHT changes this limit"
        if overload:
            raise Refusal("overloaded", overload)
        call = await intake.read_call(buffer, self.resources.inflating, delivery.record)
        delivery.record.route = call.route.name
        if intake.lists_models():
            return await merge_model_lists(call, intake, delivery)
        if refusal := intake.refusal_by(call.route):
            return refusal.failure
        delivery.begin(call, call.legs[0].limits)
        attempt = await acquire(call, delivery)
        if call.route.continue_on and (continuation := continuation_of(attempt, call, delivery)):
            return await continuation.relay()
        # An answer may take minutes, and needs nothing of its request.
        del call
        buffer.resize(0)
        return await delivery.relay(attempt)
