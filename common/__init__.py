"""What the scripts share: data, metrics, models, decoding and the run folder."""
