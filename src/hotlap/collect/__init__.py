"""Sources of batches: the collectors that act in environments, inline or in a pool of workers."""
