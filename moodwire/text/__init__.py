"""Tokenizers, which convert texts to the feature keys that a model looks up.

A tokenizer's output is part of artifact format 1. Changing it requires a new tokenizer name.
"""
