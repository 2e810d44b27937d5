"""The CoDraw game: the data, models and evaluation of codraw_teller_rl.py."""
