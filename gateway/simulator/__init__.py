"""A provider that misbehaves on request, for users, the demo, the tests and the benchmark."""
