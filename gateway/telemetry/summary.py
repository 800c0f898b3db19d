"""What is said of one request: its log line, which the metrics, the traces and the status page read as well."""

from datetime import datetime

from msgspec import Struct

from gateway.telemetry.record import CLIENT_LEFT, AttemptRecord, Record, clipped, outcome_of, upstream_code_of
from gateway.telemetry.unread import api_of

# The clocks that end an attempt because its upstream has stopped answering.
HANGS = ("idle_timeout", "progress_timeout", "first_content_timeout", "nonstream_timeout")
GUARDS = ("connect_timeout", *HANGS, "total_timeout", "response_too_large", "runaway_repetition")
RESCUES = ("retry", "fallback", "hedge", "continuation")
SILENCE_PLACES = ("before_content", "in_text", "elsewhere")
# How an attempt can end through no fault of its upstream.
BLAMELESS = ("ok", "cancelled", "empty")
_MAX_DETAIL_CHARACTERS = 500


class AttemptSummary(Struct, omit_defaults=True, gc=False):
    route: str
    role: str
    outcome: str
    ms: int
    status: int | None = None
    code: str | None = None
    upstream_id: str | None = None
    error_status: int | None = None
    # Since the request began.
    at_ms: int = 0
    # Since the attempt began.
    first_content_ms: int | None = None
    late: bool = False
    hedge_delay_ms: int | None = None
    won: bool | None = None


class Summary(Struct, kw_only=True, omit_defaults=True, gc=False):
    """docs/observability.md explains each field."""

    time: datetime
    level: str
    event: str
    id: str
    outcome: str
    ended_by: str
    status: int | None = None
    route: str | None = None
    served_by: str | None = None
    method: str
    dialect: str
    stream: bool
    model: str | None = None
    client: str | None = None
    duration_ms: int
    content_bytes: int
    attempts: list[AttemptSummary] = []
    unread_path: str | None = None
    x_request_id: str | None = None
    x_client_request_id: str | None = None
    traceparent: str | None = None
    upstream_id: str | None = None
    rescued_by: str | None = None
    continuations: int = 0
    skipped: dict[str, str] | None = None
    would_trip: list[str] | None = None
    lowered_to: int | None = None
    no_token_limit: bool = False
    empty: bool = False
    finish_reason: str | None = None
    queued_ms: int = 0
    paced_ms: int = 0
    first_content_ms: int | None = None
    longest_silence_ms: int | None = None
    silences_ms: dict[str, int] | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    upstream_code: str | None = None
    detail: str | None = None
    bug: str | None = None


def summarise(record: Record, time: datetime, now: float) -> Summary:
    """*now* is when the request ended or, for one that still runs, the present."""
    began = record.started_at
    summary = Summary(
        time=time,
        level="info",
        event="request",
        id=record.id,
        outcome="ok",
        ended_by="upstream",
        status=record.status,
        route=record.route,
        method=record.method,
        dialect=record.dialect,
        stream=record.streams,
        model=record.model,
        client=record.client,
        duration_ms=round((now - began) * 1000),
        content_bytes=record.content_bytes,
    )
    if record.served_by != record.route:
        summary.served_by = record.served_by
    # The attempts that began the answer, and whose ending the client got.
    opener = closer = None
    for attempt in record.attempts:
        summary.attempts.append(_summarise_attempt(attempt, began, now))
        if attempt.chosen:
            opener = opener or attempt
            closer = closer if attempt.dropped else attempt
            read, written = attempt.tokens
            if read is not None:
                summary.input_tokens = (summary.input_tokens or 0) + read
            if written is not None:
                summary.output_tokens = (summary.output_tokens or 0) + written
    if record.attempts:
        closer = closer or record.attempts[-1]
        summary.upstream_id = closer.upstream_id
        summary.finish_reason = closer.finish_reason and clipped(closer.finish_reason)
        summary.lowered_to, summary.no_token_limit = (opener or closer).lowered_to, (opener or closer).had_no_limit
    if record.failure:
        _add_failure(summary, record)
    elif opener and (record.continuations or opener.role != "first") and not record.is_empty:
        summary.rescued_by = _rescue(record, opener)
    if record.first_content_at is not None:
        summary.first_content_ms = round((record.first_content_at - began) * 1000)
    if record.streams and (silences := [each for _, each in silences_of(record)]):
        longest = [round(max(in_place) * 1000) for in_place in zip(*silences, strict=True)]
        summary.longest_silence_ms, summary.silences_ms = max(longest), dict(zip(SILENCE_PLACES, longest, strict=True))
    for name, value in record.client_ids.items():
        setattr(summary, name, value)
    if record.unread_path:
        summary.unread_path = api_of(record.unread_path)
    if record.queued_seconds or record.paced_seconds:
        summary.queued_ms, summary.paced_ms = round(record.queued_seconds * 1000), round(record.paced_seconds * 1000)
    if record.bug:
        summary.level, summary.bug = "error", record.bug
    summary.continuations, summary.empty = record.continuations, record.is_empty
    summary.skipped, summary.would_trip = record.skipped or None, record.would_trip or None
    return summary


def _summarise_attempt(attempt: AttemptRecord, began: float, now: float) -> AttemptSummary:
    started = attempt.started_at
    summary = AttemptSummary(
        attempt.route,
        attempt.role,
        attempt.outcome or "running",
        round(((attempt.ended_at if attempt.outcome else now) - started) * 1000),
        attempt.status,
        attempt.upstream_code,
        attempt.upstream_id,
        attempt.error_status,
        round((started - began) * 1000),
        None if attempt.content_at is None else round((attempt.content_at - started) * 1000),
        attempt.was_late,
    )
    if attempt.hedge_delay is not None:
        summary.hedge_delay_ms, summary.won = round(attempt.hedge_delay * 1000), attempt.chosen
    return summary


def _add_failure(summary: Summary, record: Record) -> None:
    failure = record.failure
    assert failure
    summary.outcome = outcome = outcome_of(failure)
    summary.level = "info" if failure is CLIENT_LEFT else "warning"
    if failure.status == CLIENT_LEFT.status and not failure.from_upstream:
        summary.ended_by = "client"
    elif not outcome.startswith("upstream_"):
        summary.ended_by = outcome if outcome in GUARDS else "gateway"
    summary.upstream_code = upstream_code_of(failure)
    # An upstream's words may quote the prompt or the key.
    if not (failure.from_upstream or failure.quotes_upstream):
        summary.detail = clipped(failure.message, _MAX_DETAIL_CHARACTERS)


def _rescue(record: Record, opener: AttemptRecord) -> str:
    """The furthest step that a successful request needed."""
    if record.continuations:
        return "continuation"
    if opener.role == "retry" and any(attempt.role == "fallback" for attempt in record.attempts):
        return "fallback"
    return opener.role


def silences_of(record: Record) -> list[tuple[AttemptRecord, tuple[float, float, float]]]:
    """Those that say something of a limit: a refusal has no stream, and a hedge's loser was not waited for."""
    was_answered = any(attempt.chosen for attempt in record.attempts)
    return [
        (attempt, attempt.silences)
        for attempt in record.attempts
        if attempt.silences
        and (attempt.status or 0) < 300
        and (attempt.chosen or not was_answered or attempt.outcome not in ("cancelled", "ok"))
    ]


def trips_of(summary: Summary) -> list[tuple[str, str]]:
    """Each guard that fired, with its route, including those that a further attempt made good."""
    trips = [(attempt.route, attempt.outcome) for attempt in summary.attempts if attempt.outcome in GUARDS]
    if summary.outcome in GUARDS and not any(guard == summary.outcome for _, guard in trips):
        trips.append((summary.served_by or summary.route or "", summary.outcome))
    return trips
