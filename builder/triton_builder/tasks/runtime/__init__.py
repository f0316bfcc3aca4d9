"""The code that runs inside Triton's Python back end. A task's version folder holds a copy of this package.

It imports nothing else of triton-builder and no torch, and runs on Python 3.10 and NumPy 1, as NVIDIA's images have.
"""
