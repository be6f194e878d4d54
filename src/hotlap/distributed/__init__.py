"""The group of learners and its collectives, and the processes and Ray actors that do a run's work."""
