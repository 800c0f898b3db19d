"""The only code that waits on an upstream: Delivery, Continuation, Acquire, Attempt and the transport."""
