"""Runs the API until SIGTERM or Ctrl-C."""

import argparse
import logging
import socket

from .app import run

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("url", help="Triton's gRPC address")
parser.add_argument("socket", type=int, help="the descriptor of a listening socket")
arguments = parser.parse_args()
logging.basicConfig(format="%(message)s")
run(arguments.url, socket.socket(fileno=arguments.socket))
