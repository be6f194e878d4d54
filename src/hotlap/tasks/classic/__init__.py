"""Tuned settings for the Gymnasium tasks that have published scores."""
