"""Reading ASAM OpenDRIVE. A place on a road is `s` metres along its reference line and `t` metres to the left."""
