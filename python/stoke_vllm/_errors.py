"""Why a model is loaded the ordinary way."""

from stoke import StokeError


class Unshareable(Exception):
    """The weights cannot be shared, or not exactly. The message is the reason."""


def reason(error: Exception) -> str:
    """Gives an error as a part of one line."""
    text = " ".join(str(error).split())
    if isinstance(error, Unshareable | StokeError):
        return text
    return f"{type(error).__name__}: {text[:300]}"
