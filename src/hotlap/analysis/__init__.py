"""Tools that examine an environment, a run's speed, or finished runs."""
