"""Text to text: the data, models and evaluation of a2c_seq2seq.py."""
