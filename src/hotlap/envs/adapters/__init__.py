"""Adapters that turn other libraries' environments into hotlap's protocol."""
