"""Turns logits into scores, along their last axis."""

import numpy as np

from .interfaces import Array


def log_softmax(logits: Array) -> Array:
    shifted = logits - logits.max(-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(-1, keepdims=True)))


def softmax(logits: Array) -> Array:
    return np.asarray(np.exp(log_softmax(logits)))


def sigmoid(logits: Array) -> Array:
    return np.asarray(np.exp(-np.logaddexp(0, -logits)))


def activated(logits: Array, activation: str) -> Array:
    if activation == "tanh":
        return np.asarray(np.tanh(logits))
    return logits if activation == "none" else {"softmax": softmax, "sigmoid": sigmoid}[activation](logits)
