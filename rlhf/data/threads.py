"""Joins rows that each hold one message into conversations: OpenAssistant's trees, and chat systems' exports."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import combinations
from typing import Any, NamedTuple

from rlhf.chat.messages import REASONING_KEYS
from rlhf.data import marks, times
from rlhf.data.cells import NO, YES, is_empty, word_of
from rlhf.data.conversations import ROLES
from rlhf.data.rows import Reading, Row, Rows, origin
from rlhf.episode import Message
from rlhf.errors import UsageError
from rlhf.utils.columns import column_value, columns_among, plain_name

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
MESSAGE_KEYS = ("tool_calls", "tool_call_id", "function_call", *REASONING_KEYS, *marks.TRAINED_IF, *marks.SKIPPED_IF)

# The role for each word that the role column may hold, as `word_of` spells it.
SPEAKERS = {role: role for role in ("user", "assistant", "system", "developer", "tool")}
SPEAKERS |= {name.replace("_", " "): role for name, role in ROLES.items()}
SPEAKERS |= dict.fromkeys(("customer", "client", "visitor", "end user", "contact", "requester", "caller"), "user")
SPEAKERS |= dict.fromkeys(("agent", "support", "operator", "admin", "staff", "chatbot", "support agent"), "assistant")
SPEAKERS |= {"inbound": "user", "incoming": "user", "true": "user"}  # as the columns `direction` and `inbound` say it
SPEAKERS |= {"outbound": "assistant", "outgoing": "assistant", "false": "assistant"}


class MessageColumns(NamedTuple):
    """The names of the columns in a table that has one message in each row."""

    role: str
    text: str
    id: str | None
    parent: str | None
    conversation: str | None


@dataclass(eq=False)
class MessageNode:
    """One message in the tree of its conversation."""

    number: int  # of its row
    row: dict[str, Any]  # without the columns of the message itself
    message: Message
    parent: "MessageNode | None" = None
    replies: list["MessageNode"] = field(default_factory=list)

    @property
    def is_answer(self) -> bool:
        return self.message["role"] == "assistant"

    @property
    def rank(self) -> float | None:
        """Its rank among the replies to its parent, if it has one. The lowest is the best."""
        with suppress(ValueError):
            return float(word_of(column_value(self.row, "rank")) or "")
        return None

    def path(self) -> list["MessageNode"]:
        """The nodes from the start of the conversation to this one."""
        path = [self]
        while path[-1].parent:
            path.append(path[-1].parent)
        return path[::-1]

    def messages(self) -> list[Message]:
        return [node.message for node in self.path()]


def find_message_columns(columns: Iterable[str], text_column: str | None = None) -> MessageColumns | None:
    """Matches the columns by their names. None unless they include a role and a text."""
    names = {plain_name(column): column for column in columns}

    def first(kind: Sequence[str]) -> str | None:
        return next((names[name] for name in kind if name in names), None)

    role = first(ROLE)
    text = first([plain_name(text_column)] if text_column else TEXT)
    return MessageColumns(role, text, first(ID), first(PARENT), first(CONVERSATION)) if role and text else None


def confirm_message_columns(rows: Sequence[Any], layout: MessageColumns) -> MessageColumns | None:
    """Checks the first row's layout against the whole file, and finds what links the messages.

    Returns None for an ordinary table, such as one of speeches or of posts.
    """
    if not all(isinstance(row, Mapping) for row in rows) or any(_has_its_answer(row, layout) for row in rows):
        return None
    speakers = {_role(row, layout) for row in rows}
    if speakers in ({"user"}, {None}):
        return None
    for row in rows:  # a conversation's first message may lack the parent's key
        columns = find_message_columns(row, layout.text)
        if columns and columns.parent:
            layout = layout._replace(parent=columns.parent)
            break
    if layout.id and any(not is_empty(row.get(layout.parent or "")) for row in rows):
        return layout
    sizes = Counter(word_of(row.get(layout.conversation or "")) for row in rows)
    if any(size > 1 for key, size in sizes.items() if key):
        return layout._replace(parent=None)
    return layout._replace(parent=None, conversation=None) if {"user", "assistant"} <= speakers else None


def _role(row: Row, layout: MessageColumns) -> str | None:
    return SPEAKERS.get(word_of(row.get(layout.role)) or "")


def _has_its_answer(row: Row, layout: MessageColumns) -> bool:
    """Whether the row has an answer beside its text. A column called `reply` may also hold a flag or an id."""
    cells = (row[name] for name in columns_among(ANSWER, tuple(row)) if name != layout.text)
    words = (word_of(cell) for cell in cells if not is_empty(cell))
    return any(word and word not in ("true", "false") and not word.isdigit() for word in words)


def as_conversations(
    rows: Rows,
    layout: MessageColumns,
    column: str | None,
    reading: Reading,
    make_rows: Callable[[list[MessageNode], Reading], Iterable[Numbered]],
) -> Rows:
    """Links the messages, and lets `make_rows` turn them into rows with a column `messages`.

    Rows that turn out not to be messages stay as they are.
    """
    numbered = list(rows.numbered)
    columns = confirm_message_columns([row for _, row in numbered], layout)
    if columns is None:
        return rows._replace(numbered=numbered)
    if not (columns.parent or columns.conversation):
        raise UsageError(
            f"{origin(rows.origin_format, numbered[0][0])}: each row is one message, with its '{columns.role}', "
            "but nothing says which belong together. Add a column 'conversation_id'."
        )
    nodes = [
        _make_node(number, row, columns, rows.origin_format)
        for number, row in _without_notes(numbered, columns, reading)
    ]
    link = _link_by_parent if columns.parent else _link_in_order
    nodes = link(nodes, columns, rows.origin_format, reading)
    reading.changed["held one message each, and were joined into conversations"] += len(nodes)
    name = column or "messages"
    joined = sorted(make_rows(nodes, reading), key=lambda numbered: numbered[0])
    return rows._replace(
        numbered=[(number, {name if key == "messages" else key: row[key] for key in row}) for number, row in joined]
    )


def _without_notes(numbered: list[Numbered], layout: MessageColumns, reading: Reading) -> list[Numbered]:
    """Drops the private notes that staff write to each other.

    A wholly private conversation is a direct one, and stays.
    """

    def is_private(row: Row) -> bool:
        if any(word_of(row[name]) in NO for name in columns_among(PUBLIC, tuple(row))):
            return True
        return any(word_of(row[name]) in YES for name in columns_among(PRIVATE, tuple(row)))

    def conversation(row: Row) -> str | None:
        return word_of(row.get(layout.conversation or ""))

    public_conversations = {conversation(row) for _, row in numbered if not is_private(row)}
    remaining = [
        (number, row) for number, row in numbered if not (is_private(row) and conversation(row) in public_conversations)
    ]
    reading.dropped["a private note"] += len(numbered) - len(remaining)
    return remaining


def _make_node(number: int, row: Row, layout: MessageColumns, origin_format: str) -> MessageNode:
    role = _role(row, layout)
    if role is None:
        raise UsageError(
            f"{origin(origin_format, number)}, field '{layout.role}': each row is one message, and "
            f"{row.get(layout.role)!r:.40} is no known role. Use user, assistant, system or tool. To take each row as "
            f'a prompt of its own, set prompt_column to "{{{layout.text}}}".'
        )
    text = row.get(layout.text)
    if is_empty(text):
        text = ""
    elif isinstance(text, int | float):
        text = str(text)
    message = {"role": role, "content": text}
    message |= {key: row[key] for key in MESSAGE_KEYS if not is_empty(row.get(key))}
    rest = {key: value for key, value in row.items() if key not in (layout.role, layout.text, *MESSAGE_KEYS)}
    return MessageNode(number, rest, message)


def _link_by_parent(
    nodes: list[MessageNode], layout: MessageColumns, origin_format: str, reading: Reading
) -> list[MessageNode]:
    """Links each message to its parent. Returns those that can be reached from a first message, parents first."""

    def key(node: MessageNode, column: str | None) -> tuple[str, str] | None:
        """An id that is unique in the file.

        Ids may restart in each conversation, and pandas may have made them floats.
        """
        id = node.row.get(column or "")
        return None if is_empty(id) else (str(node.row.get(layout.conversation or "")), str(id).removesuffix(".0"))

    by_id: dict[object, MessageNode] = {}
    for node in nodes:
        if by_id.setdefault(key(node, layout.id) or node, node) is not node:
            raise UsageError(
                f"{origin(origin_format, node.number)}: an earlier row has this '{layout.id}'. Remove one."
            )
    reached = []
    for node in filter(_is_usable, nodes):
        parent = key(node, layout.parent)
        if parent is None or (parent not in by_id and parent[1] in ("null", "0", "-1")):
            reached.append(node)
        elif parent in by_id:
            node.parent = by_id[parent]
            node.parent.replies.append(node)
    for node in reached:  # breadth first: the list grows during the loop
        reached.extend(node.replies)
    reading.dropped["an empty or deleted message, or a reply to one or to none in the file"] += len(nodes) - len(
        reached
    )
    return reached


def _is_usable(node: MessageNode) -> bool:
    has_content = node.message["content"] or "tool_calls" in node.message or "function_call" in node.message
    is_deleted = word_of(column_value(node.row, "deleted")) in ("true", "1")
    return (bool(has_content) or node.message["role"] == "tool") and not is_deleted


def _link_in_order(
    nodes: list[MessageNode], layout: MessageColumns, origin_format: str, reading: Reading
) -> list[MessageNode]:
    """Links each message to the one before it in its conversation."""
    conversations: dict[str, list[MessageNode]] = defaultdict(list)
    for node in nodes:
        id = node.row.get(layout.conversation or "")
        if is_empty(id):
            raise UsageError(
                f"{origin(origin_format, node.number)}: the message has no '{layout.conversation}'. Fill it in."
            )
        if _is_usable(node):
            conversations[str(id).strip().removesuffix(".0")].append(node)
        else:
            reading.dropped["an empty or deleted message"] += 1
    linked: list[MessageNode] = []
    for conversation in conversations.values():
        last = None
        for node in _in_order(conversation, origin_format):
            if last and _can_merge(last.message, node.message):
                last.message["content"] += "\n" + node.message["content"]
                last.row = last.row | {key: value for key, value in node.row.items() if not is_empty(value)}
                continue
            if last:
                node.parent = last
                last.replies.append(node)
            linked.append(node)
            last = node
    return linked


def _can_merge(earlier: Message, later: Message) -> bool:
    """Whether two messages are one turn.

    People send several in a row, and many templates need the roles to alternate.
    """
    is_plain = all(len(message) == 2 and isinstance(message["content"], str) for message in (earlier, later))
    return is_plain and earlier["role"] == later["role"] and later["role"] in ("user", "assistant")


def _in_order(nodes: list[MessageNode], origin_format: str) -> list[MessageNode]:
    """Sorts by the first column that gives each message a number or a time. Without one, the file's order stays."""
    unreadable = None
    columns = tuple(dict.fromkeys(key for node in nodes for key in node.row))
    for name in columns_among(NUMBERS + TIMES, columns):
        cells = [_order_cell(node.row, name) for node in nodes]
        if len(set(cells)) == 1:
            continue
        orders = [_sorted(nodes, keys) for keys in times.sort_keys(cells)]
        if nodes in orders:
            return nodes
        if any(order != orders[0] for order in orders):
            raise UsageError(
                f"{origin(origin_format, nodes[0].number)}, field '{name}': the order of this conversation "
                f"depends on whether {cells[0]!r:.40} begins with the day or the month. Write dates as 2026-01-31."
            )
        if orders:
            return orders[0]
        is_readable = [bool(times.sort_keys([cell])) for cell in cells]
        is_a_time = plain_name(name) in TIMES and any(map(str.isdigit, "".join(cells)))
        if not unreadable and (any(is_readable) or is_a_time):
            first = is_readable.index(False) if False in is_readable else 0
            unreadable = f"{origin(origin_format, nodes[first].number)}, field '{name}': {cells[first]!r:.40}"
    if unreadable:
        raise UsageError(
            f"{unreadable} does not give this message a place among the others of its conversation. Give each a "
            "number, or a time such as 2026-01-31 10:00. To take them in the file's order, rename the column."
        )
    return nodes


def _order_cell(row: Row, name: str) -> str:
    """The text to sort by. A time of day is joined to the date in the column beside it."""
    cell = "" if is_empty(row.get(name)) else str(row[name])
    date = column_value(row, plain_name(name).replace("time", "date")) if plain_name(name).endswith("time") else None
    return cell if is_empty(date) else times.with_date(cell, str(date))


def _sorted(nodes: list[MessageNode], keys: list[Any]) -> list[MessageNode]:
    is_newest_first = keys[0] > keys[-1]  # then messages with equal keys are newest first too
    return sorted(nodes[::-1] if is_newest_first else nodes, key=dict(zip(nodes, keys, strict=True)).__getitem__)


def prompt_rows(nodes: list[MessageNode], reading: Reading) -> Iterator[Numbered]:
    """Yields a row for each question that ends a branch, with its best answer if it has any."""
    questions: dict[MessageNode, None] = {}
    for leaf in nodes:
        if leaf.replies:
            continue
        if question := next((node for node in reversed(leaf.path()) if node.message["role"] == "user"), None):
            questions[question] = None
        else:
            reading.dropped["the end of a conversation in which the user says nothing"] += 1
    for question in questions:
        answers = [reply for reply in question.replies if reply.is_answer]
        last = min(answers, key=lambda answer: (answer.rank is None, answer.rank or 0), default=question)
        yield question.number, {**question.row, "messages": last.messages()}


def demonstration_rows(
    nodes: list[MessageNode], reading: Reading, is_approved: Callable[[Row], bool]
) -> Iterator[Numbered]:
    """Yields a row for each branch. An answer is trained once, however many branches share it, and not if outranked."""
    to_train = set()
    after_question = set()
    for node in nodes:
        if node.message["role"] == "user" or node.parent in after_question:
            after_question.add(node)
            best = min((reply.rank for reply in node.replies if reply.rank is not None), default=None)
            to_train |= {
                reply for reply in node.replies if reply.is_answer and reply.rank == best and is_approved(reply.row)
            }
    reading.dropped["they are answers that are outranked, or have no question or no thumb up"] += sum(
        node.is_answer and node not in to_train for node in nodes
    )
    for last in reversed(nodes):
        if last in to_train:
            path = last.path()
            messages = [
                node.message | {"weight": 0} if node.is_answer and node not in to_train else node.message
                for node in path
            ]
            to_train.difference_update(path)
            yield last.number, {**last.row, "messages": messages}


def preference_rows(nodes: list[MessageNode], reading: Reading, is_rated: Callable[[Row], bool]) -> Iterator[Numbered]:
    """Yields a pair for every two ranked answers to one message. Without a pair, an answer with a thumb is a row."""
    for node in nodes:
        ranks = {reply: reply.rank for reply in node.replies if reply.is_answer}
        ranked = sorted((reply for reply in ranks if ranks[reply] is not None), key=lambda reply: ranks[reply] or 0)
        for better, worse in combinations(ranked, 2):
            pair = {"chosen": [better.message], "rejected": [worse.message], "tie": ranks[better] == ranks[worse]}
            yield better.number, {**node.row, "messages": node.messages(), **pair}
        if len(ranked) > 1:
            continue
        for reply in ranks:
            if is_rated(reply.row):
                yield reply.number, {**reply.row, "messages": reply.messages()}
            else:
                reading.dropped["they are answers with no thumb, and no rank beside another's"] += 1
