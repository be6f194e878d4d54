"""Built-in simulators and their recipes."""
