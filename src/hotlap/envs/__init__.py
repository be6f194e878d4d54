"""The environment protocol, its guard, and adapters to it."""
