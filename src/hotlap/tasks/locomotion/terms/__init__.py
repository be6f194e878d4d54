"""The terms that a task is composed of: their settings, the built-in ones, and how they are put together."""
