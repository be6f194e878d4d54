"""Self-play driving: every car on a map is driven by one policy."""
