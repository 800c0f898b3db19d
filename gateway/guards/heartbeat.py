"""When a client that has been sent nothing is owed a sign of life."""

from gateway.config.values import OFF

# How much longer than the upstream's a client's silence may be. It buys the time for a real status.
_SLACK_SECONDS = 2.0
# A beat has to reach the client before the timeout that it declared.
_SHARE_OF_TIMEOUT = 0.9
_QUEUE_INTERVAL_SECONDS = 30.0


class Heartbeat:
    """Beats at a fixed interval, or with none mirrors the upstream, so that the client's own timeout still works."""

    def __init__(self, now: float, interval: float | None, client_timeout: float, needs_head: bool) -> None:
        self._needs_head, self._is_head_held = needs_head, False
        self._interval = interval
        self._client_timeout = client_timeout
        self.wrote_at = self._began_at = self._heard_at = now
        self._upstream_silence = 0.0
        # In the gateway's own queue there is no upstream to mirror.
        self.queued_at: float | None = None

    def held_back(self, now: float, *, longest_silence: float) -> None:
        """The upstream sent something that the client did not get."""
        if self.wrote_at == self._began_at:
            self._is_head_held = True
            # While the status is at stake, the pauses between attempts count as the upstream's silence too.
            longest_silence = max(longest_silence, self._upstream_silence, now - self._heard_at)
        self._heard_at, self._upstream_silence = now, longest_silence

    def due_at(self) -> float:
        if self._interval is not None:
            return self.wrote_at + self._interval
        if self.queued_at is not None:
            # An earlier wait on a rate limit does not count, or its 429 could no longer be a status.
            quiet_since = max(self.wrote_at, self.queued_at)
            return min(quiet_since + _QUEUE_INTERVAL_SECONDS, self.wrote_at + self._client_timeout / 2)
        is_head_owed = self._needs_head and self._is_head_held and self.wrote_at == self._began_at
        if self._heard_at - self.wrote_at <= _SLACK_SECONDS and not is_head_owed:
            return OFF
        longest = min(self._upstream_silence + _SLACK_SECONDS, self._client_timeout * _SHARE_OF_TIMEOUT)
        # A later beat would also put off the client's timeout, should the upstream now stay silent.
        return min(self.wrote_at + longest, self._heard_at + _SLACK_SECONDS)
