"""Load on a served model: what is sent, how, and what is measured."""
