"""From a built-in robot or an MJCF file to many copies of it that are stepped in MuJoCo."""
