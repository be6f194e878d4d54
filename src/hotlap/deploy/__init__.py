"""The trained agent, and the exported files that act like it without hotlap."""
