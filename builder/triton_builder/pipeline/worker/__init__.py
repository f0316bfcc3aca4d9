"""The user's code runs in a child process, one per set of sources.

So each build imports today's files, the cache sees exactly what was read, prints and crashes stay contained, and
a build with nothing to do never imports torch.
"""
