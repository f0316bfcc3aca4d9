"""Sends load to a served model and measures its latency and throughput."""
