"""Every run prints its first training example, so that the user can see whether the data was read as intended."""

from textwrap import indent

_MOST_CHARACTERS = 2000


def _shortened(text: str) -> str:
    left_out = len(text) - _MOST_CHARACTERS
    if left_out <= 0:
        return text
    half = _MOST_CHARACTERS // 2
    return f"{text[:half]} [... {left_out:,} more characters ...] {text[-half:]}"


def print_first_input(text: str, photos: int | None, reference: str | None) -> None:
    """`text` is the input as the model reads it: in its template, cut to the length limit, and so on.

    `photos` is their number, or None in a task that never has any.
    """
    with_photos = "" if photos is None else f", with {photos} {'photo' if photos == 1 else 'photos'}"
    print(f"The first input, as the model reads it{with_photos}:")
    print(indent(_shortened(text), "  "))
    print("It has no reference" if reference is None else f"Its first reference: {_shortened(reference)}")
