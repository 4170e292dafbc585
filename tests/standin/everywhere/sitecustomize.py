"""With this folder on PYTHONPATH, every Python process has the stand-in, as a machine has its GPU."""

import standin  # noqa: F401
