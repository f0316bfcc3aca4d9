"""A build as steps with cache keys, and the executors that run them."""
