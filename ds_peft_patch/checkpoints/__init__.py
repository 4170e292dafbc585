"""Resuming from a checkpoint, whatever number of ranks wrote it, and with or without DeepSpeed."""
