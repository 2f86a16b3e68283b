"""Functions for tiny stages. A compiler's child process imports them from here."""


def double(x):
    return {"y": x * 2.0}


def sine(x):
    """The graph backend has no kernel for this."""
    return {"y": x.sin()}
