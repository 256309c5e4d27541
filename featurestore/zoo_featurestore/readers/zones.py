"""Time zones that a timestamp names in text: `EDT`, `GMT+2`, `Europe/Paris`."""

import re
from datetime import datetime, timedelta, timezone, tzinfo
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

# Abbreviations with one usual meaning, by offset in hours. IST, CST, CDT, AST and GST have several, and are absent.
_ABBREVIATIONS = {
    -10: "HST",
    -9: "AKST",
    -8: "PST AKDT",
    -7: "MST PDT",
    -6: "MDT",
    -5: "EST",
    -4: "EDT",
    -3.5: "NST",
    -3: "ADT BRT ART",
    -2.5: "NDT",
    0: "UTC UT GMT WET",
    1: "CET WEST BST WAT",
    2: "CEST EET SAST CAT",
    3: "EEST MSK EAT",
    5: "PKT",
    7: "WIB",
    8: "HKT SGT AWST",
    9: "JST KST",
    9.5: "ACST",
    10: "AEST",
    10.5: "ACDT",
    11: "AEDT",
    12: "NZST",
    13: "NZDT",
}
_OFFSET_HOURS = {name: hours for hours, names in _ABBREVIATIONS.items() for name in names.split()}
_REGIONS = {"ET": "America/New_York", "CT": "America/Chicago", "MT": "America/Denver", "PT": "America/Los_Angeles"}
_NAMED_OFFSET = re.compile(r"(?:UTC|GMT)([-+])(\d\d?):?(\d\d)?")
_ZONE_AFTER_CLOCK = re.compile(
    r"(?P<clock>\d:\d\d(?:[.,]\d+)?(?: ?[AaPp][Mm]\b)?+(?: ?[-+]\d\d:?\d\d|Z)?) ?[\[(]?"
    r"(?P<zone>(?:UTC|GMT)[-+][\d:]+|[A-Z][A-Za-z]+(?:/[\w+-]+)+|[A-Z]{2,5})[\])]?(?=$| \d{4}$)"
)


class ZoneError(ValueError):
    """A zone name that is unknown or has several meanings. The message completes "holds <cell>, ..."."""


def split_zone_name(cell: str) -> tuple[str, str | None]:
    """Return `cell` without the zone name that follows its time of day, and that name or None."""
    match = _ZONE_AFTER_CLOCK.search(cell)
    if match is None:
        return cell, None
    return cell[: match.end("clock")] + cell[match.end() :], match["zone"]


def resolve_zone(name: str, year: int, recipe_zone: str) -> tzinfo:
    """Return the zone that `name` means in `year`. An abbreviation that `recipe_zone` uses has that zone's meaning."""
    if match := _NAMED_OFFSET.fullmatch(name):
        offset = timedelta(hours=int(match[2]), minutes=int(match[3] or 0))
        return timezone(-offset if match[1] == "-" else offset)
    if "/" in name or name in _REGIONS:
        try:
            return ZoneInfo(_REGIONS.get(name, name))
        except ZoneInfoNotFoundError:
            raise ZoneError(f"whose time zone {name!r} is unknown. Write it like 'Europe/Paris'") from None
    if recipe_zone != "UTC":
        for month in (1, 7):
            probe = datetime(year, month, 15, tzinfo=ZoneInfo(recipe_zone))
            if probe.tzname() == name:
                return timezone(probe.utcoffset() or timedelta())
    if name not in _OFFSET_HOURS:
        raise ZoneError(
            f"whose time zone abbreviation {name!r} is ambiguous or unknown. "
            "Set time.zone to the zone that uses it, such as 'America/Chicago' or 'Asia/Kolkata'"
        )
    return timezone(timedelta(hours=_OFFSET_HOURS[name]))
