"""Tests of an environment, which find what would spoil training."""
