"""The ways to measure how far an output is from the expected one."""
