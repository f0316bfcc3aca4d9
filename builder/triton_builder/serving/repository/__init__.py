"""The model repository: configs, manifests, and replacing a model without ever showing half of one."""
