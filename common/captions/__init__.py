"""Image captioning: the data, models and evaluation of scst.py and beam_baseline.py."""
