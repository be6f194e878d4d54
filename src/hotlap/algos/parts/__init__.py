"""The parts that algorithms are built from: the update runner, optimisers, target networks and samplers."""
