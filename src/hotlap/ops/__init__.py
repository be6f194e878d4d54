"""Pure tensor maths. Nothing here reads a value back to the host, so all of it can be part of a compiled step."""
