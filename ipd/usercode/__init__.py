"""User code: discovering its source files, and importing an in-memory snapshot of them."""
