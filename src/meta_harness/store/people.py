"""Whose a request, a label or an imported trajectory is."""

from meta_harness.errors import InputError

MAX_PERSON_CHARS = 256


def person_of(given: object) -> str | None:
    """A sender's own identifier for a person, as it is stored. Raises InputError if it is none."""
    if given is None:
        return None
    text = str(given).strip() if type(given) in (str, int) else ""
    if not (0 < len(text) <= MAX_PERSON_CHARS and text.isprintable()):
        raise InputError(f"`person` is a whole number, or 1 to {MAX_PERSON_CHARS} printable characters.")
    return text
