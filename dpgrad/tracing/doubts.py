"""What dpgrad says about a step in which it could not follow the records."""


def unchecked(doubt: str) -> str:
    """Return the warning, and the line in the report, for a step that has `doubt`.

    `doubt` is a clause that says where the records left sight. It is saved, so it must hold no value of theirs.
    """
    return (
        f"A step was not checked: {doubt}. ε holds only if no record changes another's gradient there, which "
        "dpgrad.verify_step can check."
    )
