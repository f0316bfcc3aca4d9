"""The commands bench, tune and report."""
