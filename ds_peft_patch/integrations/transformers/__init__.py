"""transformers, and the accelerate set-up under its Trainer."""
