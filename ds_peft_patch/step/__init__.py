"""A training step, and a forward without an engine. `phases` shows the step from top to bottom."""
