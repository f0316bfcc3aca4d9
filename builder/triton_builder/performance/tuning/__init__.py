"""Searches for the settings with the best throughput that give right answers within a latency budget."""
