"""Every setting, once: its parser, default and meaning. Flags and `gateway check` derive from this."""

from functools import partial
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, PlainSerializer, PlainValidator

from gateway.config import addresses, values
from gateway.config.addresses import Address, BaseUrl
from gateway.config.values import OFF

DEFAULT_ROUTE = "default"
SECRETS = frozenset({"api_key", "headers", "client_keys"})
NEVER_INHERITED = frozenset({"models", "model", "fallbacks", "pool"})
BOUND_TO_UPSTREAM = frozenset({"api_key", "headers", "token_field"})
# A route needs one of these, its own or inherited.
DESTINATIONS = frozenset({"upstream", "pool"})

HOLD_POINTS = ("content", "answer", "end")
DEFAULT_ATTEMPTS = 3
DEFAULT_BACKOFF_SECONDS = 0.5
DEFAULT_BACKOFF_MAX_SECONDS = 10.0
# The longest that healthy models are reported to stay silent is about eight and a half minutes.
LONG_SILENCE_SECONDS = 600.0


class SettingsError(Exception):
    """One line that names the variable and the fix."""


def _one_of(*keywords: str) -> PlainValidator:
    return PlainValidator(partial(values.keyword, among=keywords))


def _show_count(number: float) -> str:
    return "off" if number == OFF else str(number)


def _show_automatic(seconds: float | None) -> str:
    return "auto" if seconds is None else values.show_duration(seconds)


# A serializer says how `gateway check` prints the value.
Wait = Annotated[float, PlainValidator(values.duration), PlainSerializer(values.show_duration)]
TimeLimit = Annotated[float, PlainValidator(values.time_limit), PlainSerializer(values.show_duration)]
AutomaticTimeLimit = Annotated[
    float | None, PlainValidator(values.automatic_time_limit), PlainSerializer(_show_automatic)
]
SizeLimit = Annotated[float, PlainValidator(values.size_limit), PlainSerializer(values.show_size)]
RepeatLimit = Annotated[float, PlainValidator(values.repeat_limit), PlainSerializer(values.show_size)]
CountLimit = Annotated[float, PlainValidator(values.count_limit), PlainSerializer(_show_count)]
RatioLimit = Annotated[float, PlainValidator(values.ratio_limit), PlainSerializer(_show_count)]
Attempts = Annotated[int, PlainValidator(values.attempts)]
Switch = Annotated[bool, PlainValidator(values.boolean)]
RouteNames = Annotated[tuple[str, ...], PlainValidator(values.route_names)]
StatusesAndCodes = Annotated[tuple[str, ...], PlainValidator(values.statuses_and_codes)]
Listener = Annotated[Address, PlainValidator(addresses.address), PlainSerializer(str)]


class RouteSettings(BaseModel):
    model_config = ConfigDict(frozen=True, hide_input_in_errors=True, defer_build=True)

    upstream: Annotated[BaseUrl, PlainValidator(addresses.base_url), PlainSerializer(str)] = Field(
        description=f"The base URL that the SDK would have been given, or one of {', '.join(addresses.PROVIDERS)}"
    )
    api_key: Annotated[str | None, PlainValidator(values.api_key)] = Field(
        None, repr=False, description="Replaces the client's credential; or `none`, or `client`"
    )
    headers: Annotated[tuple[tuple[bytes, bytes], ...], PlainValidator(values.headers)] = Field(
        (), repr=False, description="Extra headers for the upstream: name=value,..."
    )
    models: Annotated[tuple[str, ...], PlainValidator(values.patterns)] = Field(
        (), description="Glob patterns: requests for these models take this route"
    )
    model: str | None = Field(None, description="Replaces the request's model")
    pool: RouteNames = Field((), description="Routes to spread this one's requests over")
    clients: Annotated[tuple[str, ...], PlainValidator(values.client_names)] = Field(
        (), description="Names of the client keys that may use this route"
    )
    allowed_paths: Annotated[tuple[str, ...], PlainValidator(values.allowed_paths)] = Field(
        (), description="guarded, or glob patterns: other paths are refused"
    )
    observe_only: Switch = Field(False, description="Changes no request, and logs what the guards would have done")
    connect_timeout: TimeLimit = Field(10.0, description="DNS, TCP and TLS")
    idle_timeout: AutomaticTimeLimit = Field(None, description="Longest silence on a stream")
    progress_timeout: TimeLimit = Field(
        default_factory=lambda route: max(LONG_SILENCE_SECONDS, route.get("idle_timeout") or 0),
        description="Longest time with only keep-alives or empty deltas",
    )
    first_content_timeout: TimeLimit = Field(
        OFF, description="Replaces the idle and progress clocks until a stream's first content"
    )
    nonstream_timeout: TimeLimit = Field(600.0, description="One attempt of a non-streaming request")
    total_timeout: TimeLimit = Field(7200.0, description="The whole request, with every attempt and wait")
    heartbeat_interval: AutomaticTimeLimit = Field(
        None, description="Longest silence toward a streaming client; auto mirrors the upstream"
    )
    hold_until: Annotated[str, _one_of(*HOLD_POINTS)] = Field(
        "content",
        description="How long a stream is held back, so that it can be retried unseen: content, answer or end",
    )
    max_attempts: Attempts = Field(DEFAULT_ATTEMPTS, description="Attempts on this route, the first included")
    backoff: Wait = Field(DEFAULT_BACKOFF_SECONDS, description="The first wait; each further one doubles")
    backoff_max: TimeLimit = Field(DEFAULT_BACKOFF_MAX_SECONDS, description="The longest wait")
    nonstream_max_attempts: Attempts = Field(
        default_factory=lambda route: min(route.get("max_attempts", 1), DEFAULT_ATTEMPTS),
        description="Attempts for a non-streaming request",
    )
    retry_budget: RatioLimit = Field(
        0.2, description="Retries per request over the last 10 s, on top of a reserve of 100"
    )
    retry_empty: Switch = Field(True, description="Asks once more for an answer that came back empty")
    retry_on: StatusesAndCodes = Field((), description="Further statuses and error codes to retry")
    rate_limit_wait: Wait = Field(60.0, description="Longest wait in line after a 429; 0 switches pacing off")
    max_concurrency: CountLimit = Field(OFF, description="Upstream requests at once; the rest wait")
    max_output_tokens: CountLimit = Field(OFF, description="Output-token ceiling")
    token_field: Annotated[str, _one_of("auto", "max_tokens", "max_completion_tokens")] = Field(
        "auto", description="Chat's limit field: max_tokens or max_completion_tokens"
    )
    max_response_bytes: SizeLimit = Field(2**20, description="Cap on generated content")
    max_repeat_bytes: RepeatLimit = Field(32 * 2**10, description="Ends an answer that loops for this many bytes")
    fallbacks: RouteNames = Field((), description="Routes to try next, in order")
    fallback_on: StatusesAndCodes = Field((), description="Further statuses and error codes to fall back on")
    breaker_failures: CountLimit = Field(5, description="Failures in a row before the route is skipped")
    breaker_cooldown: Wait = Field(15.0, description="How long it is skipped before a probe")
    hedge_after: AutomaticTimeLimit = Field(
        None, description="Starts another attempt beside one with no content yet; auto learns when"
    )
    continue_on: Annotated[tuple[str, ...], PlainValidator(values.continuation_causes)] = Field(
        (), description="Takes up an unfinished answer: interruption, length or both"
    )
    continue_with: Annotated[str, _one_of("prompt", "prefill")] = Field(
        "prompt", description="prompt asks the model to go on; prefill hands it its own unfinished turn"
    )
    max_continuations: Annotated[int, PlainValidator(values.count)] = Field(
        5, description="Further requests for one answer"
    )


class ProcessSettings(BaseModel):
    model_config = RouteSettings.model_config

    listen: Listener = Field(Address("127.0.0.1", 8080), description="Where clients connect")
    admin_listen: Listener | None = Field(None, description="Moves the operations endpoints here")
    client_keys: Annotated[dict[bytes, str], PlainValidator(values.client_keys)] = Field(
        default={}, repr=False, description="Keys that clients must present: key or name:key,..."
    )
    allow_anonymous: Switch = Field(False, description="Lets anyone who can connect spend a held key")
    allowed_origins: Annotated[tuple[str, ...], PlainValidator(values.origins)] = Field(
        (), description="Web origins whose pages may call the gateway"
    )
    max_in_flight: CountLimit = Field(10_000, description="Requests at once; more get a 503")
    max_body_bytes: SizeLimit = Field(
        64 * 2**20, description="One request body, collected response, event or held opening"
    )
    max_buffered_bytes: SizeLimit = Field(2**30, description="All of those together")
    drain_delay: Wait = Field(0.0, description="After SIGTERM, how long new requests are still served")
    drain_timeout: TimeLimit = Field(25.0, description="How long running requests then get to finish")
    log_format: Annotated[str, _one_of("auto", "json", "text")] = Field(
        "auto", description="json or text; auto is text on a terminal"
    )
    log_level: Annotated[str, _one_of("debug", "info", "warning", "warn", "error", "off")] = Field(
        "info", description="info logs every request, warning the failed ones"
    )


def variable_name(setting: str, route: str = DEFAULT_ROUTE) -> str:
    scope = "" if route == DEFAULT_ROUTE else f"ROUTES__{route}__"
    return f"GATEWAY_{scope}{setting}".upper()


def show_setting(settings: BaseModel, name: str) -> str:
    """The effective value, with secrets masked."""
    value = settings.model_dump(include={name})[name]
    if value in (None, (), {}):
        return "unset"
    if name in SECRETS and value not in ("none", "client"):
        return "********"
    if isinstance(value, bool):
        return str(value).lower()
    return ",".join(value) if isinstance(value, tuple) else str(value)
