"""What this machine has: its CPUs, memory and GPUs."""
