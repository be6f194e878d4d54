"""Pure tensor maths: no state, no host reads."""
