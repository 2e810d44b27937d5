"""Readers, tokenisers, vocabulary, batching and the toy tasks."""
