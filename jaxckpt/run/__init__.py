"""Training runs: numbered checkpoints, which of them to keep, and surviving preemption."""
