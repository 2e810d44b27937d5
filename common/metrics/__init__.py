"""Scores of generated text, computed on id tensors."""
