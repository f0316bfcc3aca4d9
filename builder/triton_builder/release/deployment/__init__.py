"""Deploys a built repository as numbered versions to a place that servers poll."""
