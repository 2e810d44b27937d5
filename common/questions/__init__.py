"""Question generation: the data, models and evaluation of discriminator_rl.py."""
