"""The ASGI edge: access, routing, the operations endpoints, and the process around them."""
