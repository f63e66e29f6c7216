"""Units of measurement, as headers and NetCDF files spell them."""

import re
import unicodedata

_SPELLINGS = {
    "°C": r"(°|deg(rees?)?[ _]?)?(c|celsius)",
    "°F": r"(°|deg(rees?)?[ _]?)?(f|fahrenheit)",
    "K": r"(deg(rees?)?[ _]?)?(k|kelvins?)",
    "m": r"met(er|re)s?",
    "s": r"sec(ond)?s?",
    "min": r"min(ute)?s?",
    "h": r"h(ou)?rs?",
    "d": r"days?",
    "%": r"percent|pct",
    "1": r"-|none|unitless|dimensionless|fraction",
}
_PREFIXED = r"[pnμumcdhkMG]?(?:m|g|s|l|L|mol|M|Pa|bar|Hz|W|Wh|J|N|V|A|S|Ω|t|B|eq)"
_OTHERS = (
    r"°|deg|degrees?|rad|ppm|ppb|ppt|psu|PSU|NTU|atm|psi|in|ft|mi|lbs?|oz|kt|mph|yr|years?|ha|dB|rpm|bpm|mmHg|‰"
    r"|[$€£]|USD|EUR|count"
)
_FACTOR = re.compile(rf"(?:{_PREFIXED}|{_OTHERS}|[hd])(?:\^?-?\d)?")


def usual_unit(unit: str) -> str:
    """Return one spelling for the common ways to write a unit.

    >>> [usual_unit(unit) for unit in ("degC", "degrees_Celsius", "Kelvin", "kg m**-2", "mm")]
    ['°C', '°C', 'K', 'kg m-2', 'mm']
    """
    text = " ".join(re.sub(r"\*\*|\^", "", unicodedata.normalize("NFKC", unit)).split())
    return next((usual for usual, form in _SPELLINGS.items() if re.fullmatch(form, text, re.IGNORECASE)), text)


def is_unit(cell: str) -> bool:
    """
    >>> [is_unit(cell) for cell in ("degC", "mg/L", "m s-1", "depth", "x")]
    [True, True, True, False, False]
    """
    factors = map(usual_unit, re.split(r"[/ ·]+", usual_unit(cell)))
    return all(factor in _SPELLINGS or _FACTOR.fullmatch(factor) for factor in factors)


def differ(first: str, second: str) -> bool:
    """Say whether two units are both stated, and not the same."""
    return bool(first and second) and usual_unit(first) != usual_unit(second)
