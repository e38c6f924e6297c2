"""A row for each message → a row for each conversation: OpenAssistant's trees, and the exports of chat systems."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, combinations
from typing import Any, NamedTuple

from rlhf.data import marks, times
from rlhf.data.cells import is_empty, word_of
from rlhf.data.conversations import REASONING, ROLES
from rlhf.data.rows import Reading, Rows, origin
from rlhf.episode import Message
from rlhf.errors import UsageError
from rlhf.utils.columns import column_value, columns_among, plain_name

Row = Mapping[str, Any]
Numbered = tuple[int, Row]

# The usual names of the columns. Of each kind, the first that a row has is taken.
ROLE = (
    *("role", "author_role", "sender_role", "speaker_role", "author_type", "sender_type", "speaker_type"),
    *("speaker", "sender", "from", "direction", "inbound", "author"),
)
TEXT = ("text", "content", "message", "body", "utterance", "message_text", "message_body", "value")
PARENT = ("parent_id", "parent_message_id", "parent", "reply_to", "in_reply_to", "in_response_to_tweet_id")
ID = ("message_id", "tweet_id", "id")
CONVERSATION = tuple(
    kind + ending
    for ending in ("_id", "id", "")
    for kind in ("conversation", "conv", "dialogue", "dialog", "chat", "thread", "ticket", "session", "case")
)
NUMBERS = (
    *("turn", "turn_id", "turn_index", "turn_number", "message_index", "utterance_idx", "position", "sequence", "seq"),
    "order",
)
TIMES = (
    "timestamp",
    *(
        event + gap + ending
        for ending in ("at", "on", "utc", "datetime", "time", "date")
        for event in ("created", "create", "creation", "sent", "posted", "message")
        for gap in ("_", "")
    ),
    *("created", "sent", "ts", "datetime", "date_time", "date/time", "time", "date"),
)
# A row that has its answer beside it is an example, and no message.
ANSWER = ("completion", "response", "output", "answer", "solution", "reply")
PUBLIC = ("public", "is_public", "ispublic")
PRIVATE = ("private", "is_private", "isprivate", "internal", "is_internal", "isinternal")
OF_A_MESSAGE = ("tool_calls", "tool_call_id", "function_call", *REASONING, *marks.TRAINED_IF, *marks.SKIPPED_IF)

SPEAKERS = {role.replace("_", " "): role for role in ("user", "assistant", "system", "developer", "tool", *ROLES)}
SPEAKERS |= {word: ROLES.get(role, role) for word, role in SPEAKERS.items()}
SPEAKERS |= dict.fromkeys(("customer", "client", "visitor", "end user", "contact", "requester", "caller"), "user")
SPEAKERS |= dict.fromkeys(("agent", "support", "operator", "admin", "staff", "chatbot", "support agent"), "assistant")
SPEAKERS |= {"inbound": "user", "incoming": "user", "true": "user"}  # as the columns `direction` and `inbound` say it
SPEAKERS |= {"outbound": "assistant", "outgoing": "assistant", "false": "assistant"}


class Layout(NamedTuple):
    """The columns of a row that is one message."""

    role: str
    text: str
    id: str | None
    parent: str | None
    conversation: str | None


@dataclass(eq=False)
class Turn:
    number: int  # of its row
    row: Row  # without the columns of the message itself
    message: Message
    parent: "Turn | None" = None
    replies: list["Turn"] = field(default_factory=list)

    @property
    def is_answer(self) -> bool:
        return self.message["role"] == "assistant"

    @property
    def rank(self) -> float | None:
        """Among the replies to its parent. The lowest is the best."""
        with suppress(ValueError):
            return float(word_of(column_value(self.row, "rank")) or "")
        return None

    def path(self) -> list["Turn"]:
        """From the start of its conversation to itself."""
        path = [self]
        while path[-1].parent:
            path.append(path[-1].parent)
        return path[::-1]

    def messages(self) -> list[Message]:
        return [turn.message for turn in self.path()]


def layout_of(columns: Iterable[str], text_column: str | None = None) -> Layout | None:
    """None unless these could be the columns of one message."""
    names = {plain_name(column): column for column in columns}

    def first(kind: Sequence[str]) -> str | None:
        return next((names[name] for name in kind if name in names), None)

    role, text = first(ROLE), first([plain_name(text_column)] if text_column else TEXT)
    return Layout(role, text, first(ID), first(PARENT), first(CONVERSATION)) if role and text else None


def message_columns(rows: Sequence[Any], layout: Layout) -> Layout | None:
    """The layout of a whole file, or None for an ordinary table, such as one of speeches or of posts."""
    if not all(isinstance(row, Mapping) for row in rows) or any(_has_its_answer(row, layout) for row in rows):
        return None
    speakers = {SPEAKERS.get(word_of(row.get(layout.role)) or "") for row in rows}
    if speakers in ({"user"}, {None}):
        return None
    parent = next((found for row in rows if (found := layout_of(row, layout.text)) and found.parent), layout)
    layout = layout._replace(parent=parent.parent)  # a first message may lack that key
    if layout.id and any(not is_empty(row.get(layout.parent or "")) for row in rows):
        return layout
    sizes = Counter(word_of(row.get(layout.conversation or "")) for row in rows)
    if any(size > 1 for key, size in sizes.items() if key):
        return layout._replace(parent=None)
    return layout._replace(parent=None, conversation=None) if {"user", "assistant"} <= speakers else None


def _has_its_answer(row: Row, layout: Layout) -> bool:
    """A column called `reply` may also hold a flag or a message's number."""
    cells = (row[name] for name in columns_among(ANSWER, tuple(row)) if name != layout.text)
    words = (word_of(cell) for cell in cells if not is_empty(cell))
    return any(word and word not in ("true", "false") and not word.isdigit() for word in words)


def as_conversations(
    rows: Rows,
    layout: Layout,
    column: str | None,
    reading: Reading,
    make: Callable[[list[Turn], Reading], Iterable[Numbered]],
) -> Rows:
    """Rows that turn out to be no messages stay as they are. `make` gives rows with `messages`, from all the turns."""
    numbered = list(rows.numbered)
    if (found := message_columns([row for _, row in numbered], layout)) is None:
        return rows._replace(numbered=numbered)
    if not (found.parent or found.conversation):
        raise UsageError(
            f"{origin(rows.place, numbered[0][0])}: each row is one message, with its '{found.role}', but nothing "
            "says which belong together. Add a column 'conversation_id'."
        )
    turns = [_turn(number, row, found, rows.place) for number, row in _without_notes(numbered, found, reading)]
    turns = (_trees if found.parent else _chains)(turns, found, rows.place, reading)
    reading.changed["held one message each, and were joined into conversations"] += len(turns)
    name = column or "messages"
    made = sorted(make(turns, reading), key=lambda numbered: numbered[0])
    return rows._replace(
        numbered=[(number, {name if key == "messages" else key: row[key] for key in row}) for number, row in made]
    )


def _without_notes(numbered: list[Numbered], layout: Layout, reading: Reading) -> list[Numbered]:
    """Staff write private notes to each other. A conversation that is private throughout is only a direct one."""

    def is_private(row: Row) -> bool:
        return any(word_of(row[name]) in ("false", "0", "no") for name in columns_among(PUBLIC, tuple(row))) or any(
            word_of(row[name]) in ("true", "1", "yes") for name in columns_among(PRIVATE, tuple(row))
        )

    def conversation(row: Row) -> str | None:
        return word_of(row.get(layout.conversation or ""))

    public = {conversation(row) for _, row in numbered if not is_private(row)}
    kept = [(number, row) for number, row in numbered if not (is_private(row) and conversation(row) in public)]
    reading.dropped["a private note"] += len(numbered) - len(kept)
    return kept


def _turn(number: int, row: Row, layout: Layout, place: str) -> Turn:
    if (role := SPEAKERS.get(word_of(row.get(layout.role)) or "")) is None:
        raise UsageError(
            f"{origin(place, number)}, field '{layout.role}': each row is one message, and "
            f"{row.get(layout.role)!r:.40} is no known role. Use user, assistant, system or tool. To take each row as "
            f'a prompt of its own, set prompt_column to "{{{layout.text}}}".'
        )
    text = row.get(layout.text)
    message = {"role": role, "content": "" if is_empty(text) else str(text) if isinstance(text, int | float) else text}
    message |= {key: row[key] for key in OF_A_MESSAGE if not is_empty(row.get(key))}
    rest = {key: value for key, value in row.items() if key not in (layout.role, layout.text, *OF_A_MESSAGE)}
    return Turn(number, rest, message)


def _trees(turns: list[Turn], layout: Layout, place: str, reading: Reading) -> list[Turn]:
    """Those that a first message leads to, each after its parent."""

    def key(turn: Turn, column: str | None) -> tuple[str, str] | None:
        """Messages may be numbered within their conversation. pandas makes floats of a column with gaps."""
        id = turn.row.get(column or "")
        return None if is_empty(id) else (str(turn.row.get(layout.conversation or "")), str(id).removesuffix(".0"))

    by_id: dict[object, Turn] = {}
    for turn in turns:
        if by_id.setdefault(key(turn, layout.id) or turn, turn) is not turn:
            raise UsageError(f"{origin(place, turn.number)}: an earlier row has this '{layout.id}'. Remove one.")
    kept = []
    for turn in filter(_is_live, turns):
        if (parent := key(turn, layout.parent)) is None or (parent not in by_id and parent[1] in ("null", "0", "-1")):
            kept.append(turn)
        elif parent in by_id:
            turn.parent = by_id[parent]
            turn.parent.replies.append(turn)
    for turn in kept:  # it grows as we go
        kept.extend(turn.replies)
    reading.dropped["an empty or deleted message, or a reply to one or to none in the file"] += len(turns) - len(kept)
    return kept


def _is_live(turn: Turn) -> bool:
    says_something = turn.message["content"] or "tool_calls" in turn.message or "function_call" in turn.message
    is_deleted = word_of(column_value(turn.row, "deleted")) in ("true", "1")
    return (bool(says_something) or turn.message["role"] == "tool") and not is_deleted


def _chains(turns: list[Turn], layout: Layout, place: str, reading: Reading) -> list[Turn]:
    """Each message follows the one before it in its conversation."""
    conversations: dict[str, list[Turn]] = defaultdict(list)
    for turn in turns:
        if is_empty(id := turn.row.get(layout.conversation or "")):
            raise UsageError(f"{origin(place, turn.number)}: the message has no '{layout.conversation}'. Fill it in.")
        if _is_live(turn):
            conversations[str(id).strip().removesuffix(".0")].append(turn)
        else:
            reading.dropped["an empty or deleted message"] += 1
    kept: list[Turn] = []
    for conversation in conversations.values():
        last = None
        for turn in _in_order(conversation, place):
            if last and _goes_on(last.message, turn.message):
                last.message["content"] += "\n" + turn.message["content"]
                last.row = {**last.row, **{key: value for key, value in turn.row.items() if not is_empty(value)}}
                continue
            if last:
                turn.parent = last
                last.replies.append(turn)
            kept.append(last := turn)
    return kept


def _goes_on(earlier: Message, later: Message) -> bool:
    """People send several messages in a row, and many templates need the roles to alternate."""
    is_plain = all(len(message) == 2 and isinstance(message["content"], str) for message in (earlier, later))
    return is_plain and earlier["role"] == later["role"] and later["role"] in ("user", "assistant")


def _in_order(turns: list[Turn], place: str) -> list[Turn]:
    """By the first column that gives each a number or a time. As the file has them if no column tells them apart."""
    unreadable = None
    for name in columns_among(NUMBERS + TIMES, tuple(dict.fromkeys(key for turn in turns for key in turn.row))):
        cells = [_order_cell(turn.row, name) for turn in turns]
        if len(set(cells)) == 1:
            continue
        orders = [_sorted(turns, places) for places in times.readings(cells)]
        if turns in orders:
            return turns
        if any(order != orders[0] for order in orders):
            raise UsageError(
                f"{origin(place, turns[0].number)}, field '{name}': the order of this conversation depends on whether "
                f"{cells[0]!r:.40} begins with the day or the month. Write dates as 2026-01-31."
            )
        if orders:
            return orders[0]
        is_read = [bool(times.readings([cell])) for cell in cells]
        is_a_time = plain_name(name) in TIMES and any(map(str.isdigit, "".join(cells)))
        if not unreadable and (any(is_read) or is_a_time):
            first = is_read.index(False) if False in is_read else 0
            unreadable = f"{origin(place, turns[first].number)}, field '{name}': {cells[first]!r:.40}"
    if unreadable:
        raise UsageError(
            f"{unreadable} does not give this message a place among the others of its conversation. Give each a "
            "number, or a time such as 2026-01-31 10:00. To take them in the file's order, rename the column."
        )
    return turns


def _order_cell(row: Row, name: str) -> str:
    """A time of day comes with the date in the column beside it."""
    cell = "" if is_empty(row.get(name)) else str(row[name])
    date = column_value(row, plain_name(name).replace("time", "date")) if plain_name(name).endswith("time") else None
    return cell if is_empty(date) else times.with_date(cell, str(date))


def _sorted(turns: list[Turn], places: list[Any]) -> list[Turn]:
    is_newest_first = places[0] > places[-1]  # then so are those of one minute
    return sorted(turns[::-1] if is_newest_first else turns, key=dict(zip(turns, places, strict=True)).__getitem__)


def prompt_rows(turns: list[Turn], reading: Reading) -> Iterator[Numbered]:
    """One for each question that ends a branch, with its best answer if it has any."""
    questions: dict[Turn, None] = {}
    for leaf in (turn for turn in turns if not turn.replies):
        if question := next((turn for turn in reversed(leaf.path()) if turn.message["role"] == "user"), None):
            questions[question] = None
        else:
            reading.dropped["the end of a conversation in which the user says nothing"] += 1
    for question in questions:
        answers = [reply for reply in question.replies if reply.is_answer]
        last = min(answers, key=lambda answer: (answer.rank is None, answer.rank or 0), default=question)
        yield question.number, {**question.row, "messages": last.messages()}


def demonstration_rows(turns: list[Turn], reading: Reading, is_approved: Callable[[Row], bool]) -> Iterator[Numbered]:
    """One for each branch. An answer is trained once, however many follow from it, and not if another ranks higher."""
    wanted, asked = set(), set()
    for turn in turns:
        if turn.message["role"] == "user" or turn.parent in asked:
            asked.add(turn)
            best = min((reply.rank for reply in turn.replies if reply.rank is not None), default=None)
            wanted |= {r for r in turn.replies if r.is_answer and r.rank == best and is_approved(r.row)}
    reading.dropped["they are answers that are outranked, or have no question or no thumb up"] += sum(
        turn.is_answer and turn not in wanted for turn in turns
    )
    for last in reversed(turns):
        if last in wanted:
            path = last.path()
            messages = [t.message | {"weight": 0} if t.is_answer and t not in wanted else t.message for t in path]
            wanted.difference_update(path)
            yield last.number, {**last.row, "messages": messages}


def preference_rows(turns: list[Turn], reading: Reading, is_rated: Callable[[Row], bool]) -> Iterator[Numbered]:
    """A pair for every two ranked answers to one message, and a row for each answer that has a thumb."""
    for turn in turns:
        ranks = {reply: reply.rank for reply in turn.replies if reply.is_answer}
        ranked = sorted((reply for reply in ranks if ranks[reply] is not None), key=lambda reply: ranks[reply] or 0)
        for better, worse in combinations(ranked, 2):
            pair = {"chosen": [better.message], "rejected": [worse.message], "tie": ranks[better] == ranks[worse]}
            yield better.number, {**turn.row, "messages": turn.messages(), **pair}
        for reply in ranks if len(ranked) < 2 else ():
            if is_rated(reply.row):
                yield reply.number, {**reply.row, "messages": reply.messages()}
            else:
                reading.dropped["they are answers with no thumb, and no rank beside another's"] += 1


def peeked(rows: Rows) -> tuple[Any, Rows]:
    """The first row, or None, and all of them."""
    rest = iter(rows.numbered)
    first = next(rest, None)
    return (
        (None, rows._replace(numbered=()))
        if first is None
        else (first[1], rows._replace(numbered=chain([first], rest)))
    )
