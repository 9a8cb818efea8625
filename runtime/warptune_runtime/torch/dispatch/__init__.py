"""How a call finds its kernel and runs it, and how that is counted."""
