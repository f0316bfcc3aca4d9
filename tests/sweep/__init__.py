"""The parts of the sweep over PyTorch's operator samples, which formats/test_operator_samples.py runs."""
