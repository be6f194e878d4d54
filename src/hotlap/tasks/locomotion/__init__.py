"""Legged robots that follow velocity commands, in MuJoCo."""
