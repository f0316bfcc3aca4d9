"""NeMo models."""
