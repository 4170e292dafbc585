"""A released weight as the tensor that it stands for: every operation on it gives the whole weight's result."""
