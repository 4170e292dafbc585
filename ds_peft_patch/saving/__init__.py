"""One save for every library: one writer, a part at a time, never over a good save."""
