"""Drives Docker Engine and Podman through the docker SDK."""
