"""Other libraries, each target beside its code. These depend on the core, and nothing depends on them."""
