"""The Python model in front of an exported one. It fills in optional inputs, and pads requests so that they merge."""
