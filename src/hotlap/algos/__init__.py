"""Learning algorithms: a config and a class each."""
