"""The vocabulary that every process shares: resources, shapes, messages and errors."""
