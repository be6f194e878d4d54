"""Where experience is collected."""
