"""Recorded episodes: reading them from files, checking them against spaces, and cutting them into batches."""
