"""Agreement between ranks, by the protocol in docs/lockstep.md. Nothing here knows DeepSpeed."""
