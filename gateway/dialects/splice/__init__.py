"""Writes the responses of a continued answer as one message."""

from gateway.dialects.splice.base import Splicer
from gateway.dialects.splice.chat import ChatSplicer
from gateway.dialects.splice.messages import MessagesSplicer

# By the dialect's name.
SPLICERS: dict[str, type[Splicer]] = {"chat": ChatSplicer, "messages": MessagesSplicer}
