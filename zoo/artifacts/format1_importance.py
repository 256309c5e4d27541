"""Recovers the importance of each column from a format-1 fit, which stores only the names of the model's inputs."""

from collections import Counter
from collections.abc import Iterable, Mapping


def parse_column_importance(importance: Mapping[str, float], encoder_inputs: Iterable[str]) -> Counter[str]:
    """Sum `importance` by source column, for a model whose encoder read `encoder_inputs`.

    Format 1 names a pair `a x b`, a derived input `count of a`, and one value of a multi-valued column `a=value`.
    A column's own name may contain "=", so the longest prefix that names known columns is used.
    """
    known_columns = {_strip_derivation(name) for name in encoder_inputs}
    column_importance: Counter[str] = Counter()
    for name, value in importance.items():
        prefixes = [name, *(name[:index] for index in reversed(range(len(name))) if name[index] == "=")]
        candidates = [[_strip_derivation(member) for member in prefix.split(" x ")] for prefix in prefixes]
        columns = next((members for members in candidates if known_columns.issuperset(members)), candidates[-1])
        for column in columns:
            column_importance.update({column: value})
    return column_importance


def _strip_derivation(name: str) -> str:
    return name.rpartition(" of ")[2]
