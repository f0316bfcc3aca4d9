"""From a built repository to production: versions in a place that servers poll, and Kubernetes objects."""
