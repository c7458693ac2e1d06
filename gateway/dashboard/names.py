"""The names by which a request can be found, and how well a search's text fits them."""

import re
from collections.abc import Callable

from gateway.telemetry.record import RequestRecord
from gateway.telemetry.spans import Phase

# Each name is kept on a line of its own, behind the character that stands for its field.
_MARKS = {
    field: chr(number)
    for number, field in enumerate(
        ("user", "key", "tenant", "class", "model", "backend", "moved", "cause"), start=1
    )
}
_USER, _KEY, _TENANT, _CLASS, _MODEL, _BACKEND, _MOVED, _CAUSE = _MARKS.values()
_ANY_MARK = f"[{''.join(_MARKS.values())}]"
_CONTROLS = re.compile(r"[\x00-\x1f]")
_TERM = re.compile(rf'(?:({"|".join(_MARKS)}):\s*)?(?:"(.*?)"(?!\S)|(\S+))')


def names_of(record: RequestRecord, phases: list[Phase]) -> str:
    names = [_TENANT + record.tenant, _CLASS + record.slo_class, _MODEL + record.model]
    for mark, name in (
        (_USER, record.user),
        (_KEY, record.key),
        (_MODEL, record.requested_model),
        (_CAUSE, record.cause),
        (_CAUSE, record.error_code),
    ):
        if name:
            names.append(mark + _CONTROLS.sub(" ", name))
    names += [_BACKEND + backend for backend in record.legs]
    for phase in phases:
        if backend := phase.attributes.get("backend"):
            names.append(f"{_BACKEND}{backend}")
            if phase.name in ("migration", "failover"):
                names.append(f"{_MOVED}{phase.attributes['reason']}")
            elif phase.name == "hand-off" and backend != phase.attributes["source"]:
                names.append(f"{_MOVED}hand-off")
    return "\n".join(dict.fromkeys(names)).casefold() + "\n"


def fit(text: str) -> Callable[[str], int | None]:
    """Gives how many of the text's words are only part of a name, or `None` if one is in none."""
    text = _CONTROLS.sub(" ", text).casefold()
    as_one_name, terms = _whole(_ANY_MARK, text), []
    for field, quoted, word in _TERM.findall(text):
        mark = _MARKS.get(field, _ANY_MARK)
        whole, stem = _whole(mark, quoted or word), quoted or word.rstrip("*")
        part = re.compile(f"{mark}[^\n]*?{re.escape(stem)}")
        terms.append((stem, part if word.endswith("*") else whole, whole if quoted else part))

    def words_in_part(names: str) -> int | None:
        if text in names and as_one_name.search(names):
            return 0
        count = 0
        for stem, best, least in terms:
            if stem not in names or not least.search(names):
                return None
            count += not best.search(names)
        return count

    return words_in_part


def _whole(mark: str, name: str) -> re.Pattern[str]:
    return re.compile(f"{mark}{re.escape(name)}\n")
