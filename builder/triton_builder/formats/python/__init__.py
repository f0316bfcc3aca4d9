"""`format: python`: a user's own Triton Python model, run without a server, with PyTorch behind the models it calls."""
