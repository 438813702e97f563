"""The agent that offers a machine's capacity, and the workers that it forks."""
