"""A stream guard for LLM APIs. docs/life-of-a-request.md is the map of this package."""
