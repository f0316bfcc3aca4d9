"""Files, processes, hardware, storage, containers and the cache."""
