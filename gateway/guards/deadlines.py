"""The clocks of one attempt. They stand still while it is the client that is being waited for."""

from gateway.config.settings import LONG_SILENCE_SECONDS
from gateway.config.values import OFF
from gateway.model.event import REASONING, TEXT, Kind
from gateway.model.limits import Limits

# Where in its answer an upstream is silent.
BEFORE_CONTENT, IN_TEXT, ELSEWHERE = range(3)

# When a clock runs out, its field in Limits, and its length.
Expiry = tuple[float, str, float]


class Deadlines:
    __slots__ = (
        "_text_idle",
        "heard_at",
        "limits",
        "longest_stall",
        "place",
        "progress_at",
        "sent_at",
        "silences",
        "streams",
    )

    def __init__(self, limits: Limits, now: float, streams: bool, text_idle_seconds: float | None) -> None:
        self.limits = limits
        self._text_idle = limits.idle_timeout or text_idle_seconds or LONG_SILENCE_SECONDS
        self.streams = streams
        self.sent_at = self.heard_at = self.progress_at = now
        self.place = BEFORE_CONTENT
        # The longest in each place.
        self.silences = [0.0, 0.0, 0.0]
        self.longest_stall = 0.0

    def heard(self, now: float, latest: Kind, has_content: bool) -> None:
        """Bytes arrived, and *latest* is the last event among them that was more than a keep-alive."""
        if now - self.heard_at > self.silences[self.place]:
            self.silences[self.place] = now - self.heard_at
        self.heard_at = now
        if latest:
            if now - self.progress_at > self.longest_stall:
                self.longest_stall = now - self.progress_at
            self.progress_at = now
            self.place = IN_TEXT if latest is TEXT else ELSEWHERE if has_content else BEFORE_CONTENT

    def note_silence(self, now: float) -> None:
        """The one that the attempt ends in."""
        self.silences[self.place] = max(self.silences[self.place], now - self.heard_at)
        self.longest_stall = max(self.longest_stall, now - self.progress_at)

    def leave_out(self, seconds: float) -> None:
        self.sent_at += seconds
        self.heard_at += seconds
        self.progress_at += seconds

    def watch_download(self, now: float) -> None:
        """A download may take longer than one answer, as long as it moves."""
        self.streams = True
        self.heard(now, REASONING, has_content=True)

    def expiries(self) -> list[Expiry]:
        """Of each clock that is running, the earliest first."""
        limits, is_before_content = self.limits, self.place == BEFORE_CONTENT
        running: list[tuple[float, str, float | None]]
        if not self.streams:
            running = [(self.sent_at, "nonstream_timeout", limits.nonstream_timeout)]
        elif is_before_content and limits.first_content_timeout != OFF:
            running = [(self.sent_at, "first_content_timeout", limits.first_content_timeout)]
        else:
            idle = self._text_idle if self.place == IN_TEXT else limits.idle_timeout or LONG_SILENCE_SECONDS
            running = [(self.heard_at, "idle_timeout", idle)]
            running.append((self.progress_at, "progress_timeout", limits.progress_timeout))
        if self.streams:
            running.append((self.heard_at, "own_idle_timeout", limits.own_idle_timeout))
        if is_before_content:
            running.append((self.sent_at, "own_first_content_timeout", limits.own_first_content_timeout))
        return sorted([(since + seconds, clock, seconds) for since, clock, seconds in running if seconds])

    def shortest(self) -> float:
        """No event can bring an expiry nearer than this, so a timer need not look more often."""
        limits = self.limits
        first = limits.own_first_content_timeout or OFF
        if not self.streams:
            return min(first, limits.nonstream_timeout)
        own_idle = limits.own_idle_timeout or OFF
        return min(first, own_idle, self._text_idle, limits.progress_timeout, limits.first_content_timeout)
