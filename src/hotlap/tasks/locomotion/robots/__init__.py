"""The built-in robots, as plain data that needs no MuJoCo."""
