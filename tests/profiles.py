"""A kernel's profile that a stored pickle names. It must stay importable from here."""


def tricube(r2):
    return (1 - r2**1.5) ** 3
