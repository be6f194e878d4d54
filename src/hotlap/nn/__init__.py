"""Networks: plain modules that know nothing of compilation."""
