"""From a built repository to production: images, deployments and Kubernetes objects."""
