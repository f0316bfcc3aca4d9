"""Where steps run: in worker processes, in a container, or on Ray."""
