"""Creating an accountant from its name."""

from dpgrad.accountants.accountant import Accountant
from dpgrad.accountants.gdp import GDPAccountant
from dpgrad.accountants.pld import PLDAccountant
from dpgrad.accountants.rdp import RDPAccountant
from dpgrad.errors import InvalidArgumentError

ACCOUNTANTS: dict[str, type[Accountant]] = {
    "pld": PLDAccountant,
    "prv": PLDAccountant,  # Opacus's name for the same idea
    "rdp": RDPAccountant,
    "gdp": GDPAccountant,
}


def create_accountant(name: str) -> Accountant:
    """Return a new accountant without steps.

    Args:
        name: "pld" (the tightest, also called "prv"), "rdp" or "gdp".

    Raises:
        DpgradError: If there is no such accountant.
    """
    if not isinstance(name, str) or name not in ACCOUNTANTS:
        raise InvalidArgumentError(
            f"There is no accountant {name!r:.60}. Use 'pld' (the tightest, also called 'prv'), 'rdp' or 'gdp'."
        )
    return ACCOUNTANTS[name]()
