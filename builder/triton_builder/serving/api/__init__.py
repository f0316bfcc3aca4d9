"""A stateless HTTP front for the tasks, in the forms that OpenAI's, Cohere's and Hugging Face's clients speak.

Serving images hold a copy of this package. So it imports nothing else of triton-builder, and runs on Python 3.10.
"""
