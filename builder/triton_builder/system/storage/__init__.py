"""Accesses files on disk, on the Hugging Face Hub, on S3 and at fsspec URLs: checkpoints, caches and deployments."""
