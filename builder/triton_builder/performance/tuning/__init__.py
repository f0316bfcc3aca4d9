"""The search for the settings with the best throughput that stay right and within a latency budget."""
