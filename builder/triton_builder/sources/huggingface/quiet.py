"""Keeps the libraries' advice on their own arguments out of a build's output, where no user can act on it."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def quiet_libraries() -> Iterator[None]:
    with ExitStack() as stack:
        for logger in map(logging.getLogger, ("transformers", "sentence_transformers")):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        yield
