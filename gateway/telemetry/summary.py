"""What the log, the metrics, the traces and the status page all derive from a finished record."""

from gateway.telemetry.record import CLIENT_LEFT, Record, clipped, outcome_of

GUARDS = (
    "connect_timeout",
    "idle_timeout",
    "progress_timeout",
    "first_content_timeout",
    "nonstream_timeout",
    "total_timeout",
    "response_too_large",
    "runaway_repetition",
)


class Summary:
    __slots__ = (
        "duration",
        "ended_by",
        "finish_reason",
        "first_content",
        "input_tokens",
        "longest_silence",
        "outcome",
        "output_tokens",
        "rescued_by",
        "trips",
        "upstream_id",
    )

    def __init__(self, record: Record) -> None:
        failure = record.failure
        self.outcome = outcome_of(failure) if failure else "ok"
        if failure is CLIENT_LEFT:
            self.ended_by = "client"
        elif failure is None or self.outcome.startswith("upstream_"):
            self.ended_by = "upstream"
        else:
            self.ended_by = self.outcome if self.outcome in GUARDS else "gateway"
        self.duration = record.ended_at - record.started_at
        self.first_content = None if record.first_content_at is None else record.first_content_at - record.started_at
        self.longest_silence: float | None = None
        self.finish_reason: str | None = None
        self.upstream_id: str | None = None
        self.input_tokens: int | None = None
        self.output_tokens: int | None = None
        # Each guard that fired, with its route, including those that a further attempt made good.
        self.trips: list[tuple[str, str]] = []
        # How a request that succeeded was saved: retry, fallback, hedge or continuation.
        self.rescued_by = "continuation" if record.continuations and not failure else None
        for attempt in record.attempts:
            if attempt.outcome in GUARDS:
                self.trips.append((attempt.route, attempt.outcome))
            if attempt.outcome == "cancelled" and not failure:
                continue  # The loser of a hedge, or a link that was of no use.
            self.upstream_id = attempt.upstream_id or self.upstream_id
            if attempt.longest_silence is not None:
                self.longest_silence = max(self.longest_silence or 0.0, attempt.longest_silence)
            if attempt.outcome == "ok" and not failure and not self.rescued_by:
                self.rescued_by = attempt.role if attempt.role in ("retry", "fallback", "hedge") else None
            if attempt.outcome == "ok" or failure or record.continuations:
                self._add_usage(*attempt.tokens)
                self.finish_reason = attempt.finish_reason and clipped(attempt.finish_reason)
        if self.outcome in GUARDS and not any(guard == self.outcome for _, guard in self.trips):
            self.trips.append((record.final_route or "", self.outcome))

    def _add_usage(self, read: int | None, written: int | None) -> None:
        if read is not None:
            self.input_tokens = (self.input_tokens or 0) + read
        if written is not None:
            self.output_tokens = (self.output_tokens or 0) + written
