"""Where arrays live: placement, transfers, memory and the other hosts."""
