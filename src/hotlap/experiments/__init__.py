"""From one run to a result: seeds and sweeps, and the processes that train their runs side by side."""
