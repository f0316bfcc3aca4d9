"""The types that every layer shares: contracts, cases, evidence, manifests and errors."""
