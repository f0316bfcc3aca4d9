"""The ways to start Triton: embedded, or in a container."""
