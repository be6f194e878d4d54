"""Motion tracking: a robot follows a recorded clip."""
