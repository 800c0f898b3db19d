"""Takes up an unfinished answer with further requests."""

import itertools

from msgspec.structs import replace

from gateway.continuation.joined_answer import JoinedAnswer
from gateway.continuation.prefill import method_on
from gateway.continuation.splice import SPLICERS
from gateway.continuation.usage import TokenAllowance
from gateway.guards.buffers import Buffer
from gateway.guards.call_limits import tightened
from gateway.guards.pool import leg_after
from gateway.guards.replay import can_be_sent_again, obstacle_to
from gateway.guards.token_ceiling import requested_limit
from gateway.model.call import Call, Leg
from gateway.model.codes import Refusal, own_failure
from gateway.model.event import Event
from gateway.model.failure import Failure
from gateway.relay.acquire import acquire, has_answer
from gateway.relay.attempt import Attempt
from gateway.relay.delivery import Delivery


def continuation_of(attempt: Attempt, call: Call, delivery: Delivery) -> "Continuation | None":
    """None unless the answer is of a kind that can be continued."""
    splicer, fields = SPLICERS.get(call.dialect.name), call.dialect.token_fields
    obstacle: str | None
    if not has_answer(attempt) or attempt.leg.limits.observe_only:
        return None
    if splicer is None or fields is None:
        obstacle = "dialect"
    elif attempt.is_whole:
        obstacle = "not_streaming"
    elif not call.body.has("messages") or memoryview(call.body.fields["messages"])[0] != ord("["):
        obstacle = "no_messages"
    elif not can_be_sent_again(call, never_started=False):
        obstacle = "side_effects"
    elif not (obstacle := splicer.obstacle(call.body)):
        try:
            client_limit = requested_limit(call.body, fields)
        except Refusal:
            obstacle = "token_limit"
        else:
            allowance = TokenAllowance(client_limit=client_limit, is_per_link=splicer.limit_is_per_link)
            cap_bytes = call.legs[0].limits.max_response_bytes
            answer = JoinedAnswer(splicer(), allowance, causes=call.route.continue_on, cap_bytes=cap_bytes)
            return Continuation(attempt, call, delivery, answer)
    delivery.note_skipped("continuation", obstacle)
    return None


class Continuation:
    def __init__(self, first: Attempt, call: Call, delivery: Delivery, answer: JoinedAnswer) -> None:
        self._link = first
        self._call = call
        self._delivery = delivery
        self._answer = answer
        self._links_left = call.route.max_continuations
        self._buffer = Buffer(delivery.resources.buffers)
        # That of the latest link from which the client got something.
        self._serving = first.leg.lane

    async def relay(self) -> Failure | None:
        answer, delivery = self._answer, self._delivery
        try:
            while True:
                link = self._link
                await delivery.relay(link, self._join)
                if delivery.breach:
                    return delivery.breach
                link.entry.dropped = not answer.link_is_joined
                answer.end_link(self._failure_of(link), link.decoder.usage, link.decoder.tokens()[1])
                if not await self._start_next_link():
                    delivery.pass_on(answer.ending)
                    return delivery.breach or answer.failure
        finally:
            self._buffer.resize(0)

    def _join(self, events: list[Event]) -> list[Event]:
        answer, link = self._answer, self._link
        relayed = answer.take(events, link.decoder.usage)
        self._delivery.record.continuations = answer.joined_links
        try:
            self._buffer.hold_response(answer.held_bytes)
        except Refusal:
            answer.give_up("too_long")
            self._buffer.resize(0)
        if relayed:
            self._serving = link.leg.lane
        if answer.link_is_useless:
            link.close()
        return relayed

    def _failure_of(self, link: Attempt) -> Failure | None:
        """A link that was closed here has no failure of its own, and must not pass for a finished one."""
        if self._answer.link_quotes_request:
            return own_failure("upstream_interrupted", "the model quoted the request to continue, and did not finish")
        if self._answer.link_is_joined and self._answer.link_passed_cap:
            what = "a continuation's reasoning passed"
            return self._call.legs[0].limits.breached("response_too_large", what, "max_response_bytes")
        if self._answer.link_has_huge_event:
            return own_failure("response_too_large", "a continuation brought an event too large to be joined")
        return link.failure

    async def _start_next_link(self) -> bool:
        answer, call = self._answer, self._call
        if answer.cause is None:
            return False
        serving = [leg.lane for leg in call.legs].index(self._serving)
        tokens_left = answer.allowance.left(call.legs[serving].limits.max_output_tokens)
        obstacle = answer.obstacle()
        if not obstacle and tokens_left < 1:
            obstacle = "token_limit"
        elif not obstacle and not self._links_left:
            obstacle = "links_spent"
        if not obstacle:
            self._links_left -= 1
            # A route that was cut off is tried last.
            first = leg_after(call.legs, serving) if answer.cause == "interruption" else serving
            legs = self._legs_from(first, tokens_left)
            for method, alike in itertools.groupby(legs, lambda leg: method_on(leg.lane.route)):
                request = replace(call, body=call.body.copy(), legs=tuple(alike), is_link=True)
                answer.start_link(request.body, method)
                link = await self._acquire(request)
                if has_answer(link) and not link.is_whole:
                    self._link = link
                    return True
                link.close()
            obstacle = "link_refused"
        self._delivery.note_skipped("continuation", obstacle)
        return False

    async def _acquire(self, link: Call) -> Attempt:
        """The link's messages are a copy of the client's, which all its attempts share."""
        copy = Buffer(self._delivery.resources.buffers)
        copy.resize(len(link.body.fields["messages"]))
        try:
            return await acquire(link, self._delivery)
        finally:
            copy.resize(0)

    def _legs_from(self, first: int, tokens_left: float) -> tuple[Leg, ...]:
        call = self._call
        return tuple(
            replace(leg, limits=tightened(leg.limits, "max_output_tokens", tokens_left, "the request's own limit"))
            for leg in call.legs[first:] + call.legs[:first]
            if leg.lane is self._serving or not obstacle_to(leg.lane.route, call)
        )
