"""Settings, the routes they resolve to, and which route a request takes."""
