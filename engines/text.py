"""Names and messages that come from users and engines, made safe to show."""


def printable(text: str) -> str:
    """With control codes and lone surrogates spelled out, for a terminal or a file."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
