"""Rewrites formatted numbers (digit grouping, currency, percent, accounting signs) as plain floating-point literals."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_MAJOR_CODES = "usd|eur|gbp|jpy|cny|rmb|chf|aud|inr|brl|mxn|sek|nok|dkk|pln"
# ISO 4217. These need a space beside the number, because `TOP10` and `PEN123` are usually identifiers.
_OTHER_CODES = (
    "aed|afn|all|amd|ang|aoa|ars|awg|azn|bam|bbd|bdt|bgn|bhd|bif|bmd|bnd|bob|bsd|btn|bwp|byn|bzd|cad|cdf|clp|cop|crc|"
    "cup|cve|czk|djf|dop|dzd|egp|ern|etb|fjd|fkp|gel|ghs|gip|gmd|gnf|gtq|gyd|hkd|hnl|hrk|htg|huf|idr|ils|iqd|irr|isk|"
    "jmd|jod|kes|kgs|khr|kmf|kpw|krw|kwd|kyd|kzt|lak|lbp|lkr|lrd|lsl|lyd|mad|mdl|mga|mkd|mmk|mnt|mop|mru|mur|mvr|mwk|"
    "myr|mzn|nad|ngn|nio|npr|nzd|omr|pab|pen|pgk|php|pkr|pyg|qar|ron|rsd|rub|rwf|sar|sbd|scr|sdg|sgd|shp|sle|sos|srd|"
    "ssp|stn|svc|syp|szl|thb|tjs|tmt|tnd|top|try|ttd|twd|tzs|uah|ugx|uyu|uzs|ves|vnd|vuv|wst|xaf|xcd|xcg|xof|xpf|yer|"
    r"zar|zmw|zwg|kr\.?|rs\.?|rp\.?|fr\.|lei"
)
_SYMBOL = rf"[a-z]{{0,3}}\p{{Sc}}|zł|kč|руб\.?|円|元|원|{_MAJOR_CODES}"
_CURRENCY_PREFIX = rf"^([-+(]?) *(?:(?:{_SYMBOL}) *|(?:{_OTHER_CODES}) +)"
_CURRENCY_SUFFIX = rf"(?: *(?:{_SYMBOL})| +(?:{_OTHER_CODES}))(\)?)$"
_LITERAL = r"^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|infinity)$"
_GROUP_MARKS = {",": "[ '’.]", ".": "[ '’,]", None: "[ '’]"}


def _match_pattern(cells: pa.Array, pattern: str) -> np.ndarray:
    return pc.match_substring_regex(cells, pattern).fill_null(False).to_numpy(zero_copy_only=False)


def _remove_grouping(cells: pa.Array, decimal: str | None) -> pa.Array:
    """Return each cell as a literal under the decimal mark `decimal`, or null if it is not a number under it."""
    group = _GROUP_MARKS[decimal]
    integer = rf"[1-9]\d{{0,2}}({group}\d{{3}})+"
    if decimal == ".":
        integer += r"|[1-9]\d?(,\d\d)+,\d{3}"  # Indian grouping: 12,34,567
    is_grouped = _match_pattern(cells, rf"^[-+]?({integer})([{decimal or '.'}]\d+)?$")
    if is_grouped.any():
        cells = pc.if_else(is_grouped, pc.replace_substring_regex(cells, group, ""), cells)
    if decimal == ",":
        cells = pc.replace_substring(pc.replace_substring(cells, ".", "?"), ",", ".")
    return pc.if_else(_match_pattern(cells, _LITERAL), cells, None)


def _convert_amounts(cells: pa.Array, decimal: str | None) -> pa.Array:
    """Return the literal of each amount or percentage, or null.

    A cell that is valid under only one decimal mark is read under that mark. `1,234` and `1.234` are valid under both,
    so they follow `decimal`, and are null if another cell contradicts it.
    """
    cells = pc.replace_substring_regex(cells, r"^\p{Sc} *-$|^- *\p{Sc}$", "$0")  # zero in accounting format
    digits = pc.replace_substring_regex(cells, _CURRENCY_PREFIX, r"\1")
    digits = pc.replace_substring_regex(digits, _CURRENCY_SUFFIX, r"\1")
    has_currency = pc.not_equal(digits, cells).to_numpy(zero_copy_only=False)
    digits = pc.replace_substring_regex(digits, r"^\( *(.*?) *\)$", r"-\1")
    digits = pc.replace_substring_regex(digits, r"^(\d.*[.,]\d+|\d+)-$", r"-\1")
    is_percentage = _match_pattern(digits, r"\d *[%％]$") & ~has_currency
    digits = pc.if_else(is_percentage, pc.replace_substring_regex(digits, " *[%％]$", ""), digits)

    by_point = _remove_grouping(digits, ".")
    by_comma = _remove_grouping(digits, ",")
    point_valid = by_point.is_valid().to_numpy(zero_copy_only=False)
    comma_valid = by_comma.is_valid().to_numpy(zero_copy_only=False)
    has_unit = has_currency | is_percentage
    shows_point = (has_unit & point_valid & ~comma_valid).any()
    shows_comma = (has_unit & comma_valid & ~point_valid).any()
    literals = pc.if_else(has_unit, pc.coalesce(by_point, by_comma), _remove_grouping(digits, decimal))

    is_ambiguous = has_unit & point_valid & comma_valid & _match_pattern(digits, "[.,]")
    if decimal == ",":
        resolved = None if shows_point else by_comma
    elif shows_comma:
        resolved = None
    elif decimal == ".":
        resolved = by_point
    else:
        implies_point = _match_pattern(cells, r"^[-+(]?[$£¥₹][-(]?\d|^[^,]*%\)?$")
        resolved = pc.if_else(implies_point, by_point, None)
    literals = pc.if_else(is_ambiguous, resolved, literals)
    # An exponent gives exactly the float that `0.294` gives, which a division by 100 does not.
    scaled = pc.replace_substring_regex(literals, r"^([^e]+)$", r"\1e-2")
    return pc.if_else(is_percentage, pc.if_else(_match_pattern(literals, "e"), None, scaled), literals)


def convert_to_literals(cells: pa.Array, decimal: str | None) -> pa.Array:
    """Return a floating-point literal for each trimmed, lower-case cell, or null where it is not clearly a number.

    `decimal` is the file's decimal mark, or None if it is unknown.
    """
    has_full_width_digit = _match_pattern(cells, "[０-９]") & _match_pattern(cells, "^[ -~\u3000！-～￠-￦円元]*$")
    if has_full_width_digit.any():  # NFKC is limited to these, because it would also turn `5²` into 52
        cells = pc.if_else(has_full_width_digit, pc.utf8_lower(pc.utf8_normalize(cells, "NFKC")), cells)
    for pattern, replacement in (("^true$", "1"), ("^false$", "0"), ("−", "-"), (r"[\x{a0}\x{202f}\x{2009}]", " ")):
        cells = pc.replace_substring_regex(cells, pattern, replacement)
    literals = _remove_grouping(cells, decimal)
    if literals.null_count == cells.null_count:
        return literals
    is_remaining = pc.and_(literals.is_null(), cells.is_valid())
    return pc.replace_with_mask(literals, is_remaining, _convert_amounts(cells.filter(is_remaining), decimal))
