"""Models that have no manifest: all that is known of them is their config, and the files beside it."""
