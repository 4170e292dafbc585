"""Agreement between ranks, by the protocol in docs/ranks.md. Nothing here knows DeepSpeed."""
