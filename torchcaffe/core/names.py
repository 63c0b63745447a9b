"""Names that must differ from each other."""


def claim_name(name: str, taken: set[str]) -> str:
    """That name, with underscores appended until it is free. It is taken from then on."""
    while name in taken:
        name += "_"
    taken.add(name)
    return name
