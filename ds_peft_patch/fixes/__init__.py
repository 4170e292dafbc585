"""Faults of DeepSpeed itself, one file each."""
