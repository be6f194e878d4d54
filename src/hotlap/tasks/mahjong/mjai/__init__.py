"""Playing at another program's table, by the MJAI protocol."""
