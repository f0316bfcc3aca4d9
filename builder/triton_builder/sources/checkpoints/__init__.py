"""Reads each checkpoint format as flat keys, and finds the module's weights among them.

No reader runs the checkpoint's code unless `allow_pickle` is set.
"""
