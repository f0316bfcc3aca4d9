"""Where checkpoints live: on disk, on the Hugging Face Hub or on S3. Finds the files of one and makes them local."""
