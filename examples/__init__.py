"""Further algorithms, written like the five scripts and over the same common/."""
