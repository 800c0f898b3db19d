"""What all requests of the process share, whatever the settings."""

import asyncio
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from gateway.guards.buffers import BufferPool
from gateway.relay.timing import Timers
from gateway.upstream.contract import Transport

if TYPE_CHECKING:
    from gateway.relay.scout import Scout


@dataclass(frozen=True, slots=True)
class Resources:
    transport: Transport
    buffers: BufferPool
    timers: Timers = field(default_factory=Timers)
    scouts: "set[Scout]" = field(default_factory=set)
    # One request body at a time: the decompressor's own memory can be megabytes, and nothing counts it.
    inflating: asyncio.Lock = field(default_factory=asyncio.Lock)
