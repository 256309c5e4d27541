"""What a column's name suggests about its type and role."""

import re
from dataclasses import dataclass
from functools import cached_property

_ENTITIES = (
    "user|usr|customer|cust|client|account|acct|member|subscriber|visitor|patient|person|household|employee|student|"
    "player|buyer|shopper|borrower|applicant|guest|donor|subject|participant|respondent|contact|lead|session"
)
_NUMBERED_RECORDS = "order|invoice|card|policy|contract|ticket|serial|transaction|booking|loan|case|reference|ref|row"
_ID_SUFFIXES = "id|uu?id|guid|key|hash"
_NUMBER_SUFFIXES = "number|num|nbr|no|nr"

_ENTITY = re.compile(rf"(.*_)?(({_ENTITIES})_?({_ID_SUFFIXES}|{_NUMBER_SUFFIXES}|code|name|ref)?|uid|e_?mail)")
_IDENTIFIER = re.compile(rf"(.*_)?({_ID_SUFFIXES}|({_NUMBERED_RECORDS})_?({_ID_SUFFIXES}|{_NUMBER_SUFFIXES}))")
_CODE_WORD = re.compile(
    "code|zip|zipcode|postcode|type|category|cat|class|group|channel|ip|os|systems?|browser|device|app|model|brand|ad|"
    "region|country|city|state|store|shop|site|campaign|segment|sku|phone|source|status|item|product|version|"
    "(item|product|ad|store|shop|site)id"
)
_QUANTITY_WORD = re.compile(
    "counts?|cnt|n|num|nb|total|sum|mean|avg|min|max|age|price|amount|cost|value|revenue|income|salary|spend|spent|"
    "sales|fee|gain|loss|score|rate|ratio|percent|pct|qty|quantity|duration|length|size|days?|weeks?|months?|years?|"
    "hours?|minutes?|seconds|time|since|per|depth|rank|balance|tenure|distance|miles|km|weight|height|width|area|"
    "volume|visits|views|orders|nights|limit|budget|population"
)
_TIME_WORD = re.compile(".*(time|date|stamp)|ts|dt|day|hour|at|when|epoch|created|asof")
# A date that describes an entity or a later stage of a record, and not the moment at which the row is scored.
_ATTRIBUTE_DATE_WORD = re.compile(
    "(sign(ed)?up|join|regist|enrol|birth|expir|renew|updat|modif|cancel|terminat|activat|acqui|onboard|subscri|"
    "deliver|export|extract|ingest).*|sign|signed|reg|dob|born|since|first|last|latest|prev|previous|next|hired?|"
    "opened|closed?|end|ends|ended|until|due|deadline|ship|shipped|shipping|resolved|loaded|membership|founded"
)
# A date that is written when something happens, unlike a plan such as a due date.
_RECORDED_DATE_WORD = re.compile(
    "(updat|modif|cancel|terminat|refund).*|last|latest|edited|changed|closed|resolved|completed|finished|ended|paid|"
    "shipped|delivered|returned|converted|churned|approved|rejected"
)
_PLANNED_DATE_WORD = re.compile("(estimat|expect|schedul|promis).*|planned|due|deadline|next|by|until")
_EVENT_DATE_WORD = re.compile(
    "date|time|datetime|timestamp|ts|dt|day|hour|month|week|period|at|when|asof|of|snapshot|cutoff|event|sent|send|"
    "shown|impression|click|order|ordered|purchase|transaction|visit|session|request|application|observation|scored"
)
# A value that an export holds as of its own date, and not as of the date of the line.
_MUTABLE_STATE = re.compile(
    r"(.*_)?(churn(ed)?|lapsed|(in)?active|lifetime|c?ltv|clv|recency|rfm|last|latest|next|returned|refunded|"
    r"cancel+ed|rating|review)(_.*)?|((.*_)?(order|payment|delivery|shipment|customer|account|subscription)_)?status|"
    r"(total|n|num)_(orders|purchases|visits)|total_spent|(order|purchase)s?_count"
)
_GENERIC_DATE_WORDS = {"date", "time", "datetime", "timestamp", "ts", "dt", "day", "at", "on", "of"}


@dataclass(frozen=True)
class ColumnName:
    """Predicates over the words of `header`."""

    header: str

    @cached_property
    def words(self) -> list[str]:
        """The lowercase words: `siteID_2` has `site` and `id`."""
        return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", self.header)]

    @property
    def is_row_id(self) -> bool:
        """Whether it is a generic name of a primary key."""
        return re.fullmatch(r"(row[ _]?)?id", self.header.lower()) is not None

    @property
    def is_entity(self) -> bool:
        """Whether it names whom a row describes, like `customer_id` or `ACCOUNTNUM`."""
        return _ENTITY.fullmatch("_".join(self.words)) is not None and not self._counts_entities

    @property
    def _counts_entities(self) -> bool:
        """`spend_per_user` and `n_customer` end like an entity, and are quantities."""
        return self.words[-1] != "id" and any(map(_QUANTITY_WORD.fullmatch, self.words[:-1]))

    @property
    def is_identifier(self) -> bool:
        """Whether it names a key of anything, like `ad_id` or `order_no`."""
        return self.is_entity or _IDENTIFIER.fullmatch("_".join(self.words)) is not None

    @property
    def is_quantity(self) -> bool:
        """Whether it names a count, an amount or a measurement."""
        if self.is_identifier or self.words[-1:] in (["code"], ["type"]):
            return False
        return any(map(_QUANTITY_WORD.fullmatch, self.words))

    @property
    def is_code(self) -> bool:
        """Whether it names a nominal code, like `zip` or `device_type`."""
        if self.is_identifier:
            return True
        return bool(self.words) and _CODE_WORD.fullmatch(self.words[-1]) is not None and not self.is_quantity

    @property
    def is_time(self) -> bool:
        """Whether it names a date or a time."""
        return any(map(_TIME_WORD.fullmatch, self.words))

    @property
    def is_timestamp(self) -> bool:
        """Whether it can only name a point in time, like `order_date` or `ts`, and not a duration or a date's part."""
        if self.words[-1:] == ["time"]:
            return len(self.words) == 2 and self.words[0] in ("event", "date")
        is_point = bool(self.words) and re.fullmatch(".*timestamp|date|datetime|ts|at", self.words[-1]) is not None
        return is_point and not self.is_attribute_date

    @property
    def is_attribute_date(self) -> bool:
        """Whether a date of this name is an attribute, like `signup_date`, `account_created` or `expires_at`."""
        if any(map(_ATTRIBUTE_DATE_WORD.fullmatch, self.words)):
            return True
        has_entity_word = any(re.fullmatch(_ENTITIES, word) for word in self.words if word != "session")
        return has_entity_word and not self.is_event_date

    @property
    def is_recorded_date(self) -> bool:
        """Whether a date of this name is unknown until it has passed, like `updated_at` or `last_login`."""
        is_planned = any(map(_PLANNED_DATE_WORD.fullmatch, self.words))
        return not is_planned and any(map(_RECORDED_DATE_WORD.fullmatch, self.words))

    @property
    def is_mutable_state(self) -> bool:
        """Whether it names a value that is overwritten as time passes, like `status` or `lifetime_value`."""
        return _MUTABLE_STATE.fullmatch("_".join(self.words)) is not None

    @property
    def is_event_date(self) -> bool:
        """Whether a date of this name is the time of an event or a snapshot, like `sent_at`, `as_of` or `date`."""
        specific_words = [word for word in self.words if word not in _GENERIC_DATE_WORDS]
        if self.words[:2] == ["as", "of"]:
            return True
        return any(map(_EVENT_DATE_WORD.fullmatch, specific_words or self.words))
