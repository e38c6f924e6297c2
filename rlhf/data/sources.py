"""A data setting → rows: from a file, a folder, a glob, the hub, a table in memory, or a list of those or of rows."""

import glob
import logging
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from rlhf.data import files
from rlhf.data.cells import plain
from rlhf.data.context import media_refusal
from rlhf.data.formats import SUFFIXES, read_file, suffix
from rlhf.data.rows import Reading, Rows, Texts
from rlhf.episode import Prompt
from rlhf.errors import UsageError, brief

log = logging.getLogger(__name__)

TRAINING_SPLITS, HELD_OUT_SPLITS = ("train",), ("validation", "valid", "val", "dev", "eval", "test")
TO_LIST = ("to_dicts", "to_pylist", "to_list", "tolist")  # of Polars, Arrow and NumPy
SAVED_BY_DATASETS = ("state.json", "dataset_dict.json")


class _Name(NamedTuple):
    """`PLACE[:CONFIG][#SPLIT]`. A file whose own name has such a sign is that file."""

    place: str
    config: str | None = None
    split: str | None = None

    @staticmethod
    def of(text: str) -> "_Name":
        if os.path.exists(text):
            return _Name(text)
        rest, mark, split = text.rpartition("#") if "#" in text else (text, "", "")
        place, _, config = rest.rpartition(":")
        has_config = place and not os.path.exists(rest) and re.fullmatch(r"[\w.-]+", config)
        return _Name(place if has_config else rest, config if has_config else None, split if mark else None)

    @property
    def is_on_the_hub(self) -> bool:
        looks_so = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", self.place) and suffix(Path(self.place)) not in SUFFIXES
        return bool(looks_so) and not os.path.exists(self.place)


def stored_source(text: str | os.PathLike[str]) -> str:
    """Text that finds the same data from any working directory."""
    name = _Name.of(text := os.path.expanduser(text))
    return text if name.is_on_the_hub else str(Path(name.place).resolve()) + text[len(name.place) :]


def is_list_of_sources(source: Any) -> bool:
    """Rather than of rows. One prompt may look like a file's name, but not every one of them does."""
    if not isinstance(source, list | tuple) or isinstance(source, Texts) or not source:
        return False
    could_be = all(_names_data(item) if isinstance(item, str) else _is_source(item) for item in source)
    return could_be and not all(map(_is_two_words, source))


def _is_two_words(item: Any) -> bool:
    """As 'and/or' is. A hub data set is told from that by a `#split`, a `:config`, or a name such as 'openai/gsm8k'."""
    is_two = isinstance(item, str) and re.fullmatch(r"[^\W\d_]+/[^\W\d_]+|\w{1,4}/\w{1,4}", item)
    return bool(is_two) and not os.path.exists(item)


def _is_source(item: Any) -> bool:
    is_table = (hasattr(item, "features") or hasattr(item, "columns")) and not isinstance(item, Prompt)
    return is_table or isinstance(item, os.PathLike)


def _names_data(text: str) -> bool:
    name = _Name.of(os.path.expanduser(text))
    has_suffix = suffix(Path(name.place)) in SUFFIXES
    if os.path.isdir(name.place):  # a prompt of one word may happen to be a folder's name too
        return bool(re.search(r"\w", name.place)) and any(
            suffix(path) in SUFFIXES for path in Path(name.place).rglob("*")
        )
    if os.path.exists(name.place) or (glob.has_magic(name.place) and "/" in name.place and glob.glob(name.place)):
        return has_suffix or "/" in name.place
    is_hub_name = name.is_on_the_hub and re.match(r"[^/]*[A-Za-z]{2}", name.place)  # and not a fraction
    return bool(has_suffix or is_hub_name) and not re.search(r"\s", name.place)


def read_rows(source: Any, setting: str, reading: Reading, held_out: bool) -> Iterator[Rows]:
    """`held_out` says which split is taken of a source that has several, if it names none."""
    place = f"{setting}[{{}}]"
    if isinstance(source, str | os.PathLike):
        yield from _named(os.path.expanduser(source), reading, HELD_OUT_SPLITS if held_out else TRAINING_SPLITS)
    elif isinstance(source, Mapping):
        raise UsageError(f"{setting} is a mapping with the keys {list(source)}. Give one split, or a list of rows.")
    elif is_list_of_sources(source):
        for index, item in enumerate(source):
            yield from read_rows(item, f"{setting}[{index}]", reading, held_out)
    elif isinstance(source, Sequence):
        _refuse_a_file_among_prompts(source, setting)
        if source and not isinstance(source, Texts) and all(_is_two_words(row) and _names_data(row) for row in source):
            log.warning(f"{setting} is read as prompts. If they are hub data sets, write one as '{source[0]}#train'.")
        yield Rows(place, enumerate(source))
    elif hasattr(source, "iloc"):
        yield Rows(place, enumerate(_pandas_rows(source, setting)), is_from_arrow=True)
    elif hasattr(source, "features") and hasattr(source, "__len__"):
        yield Rows(place, enumerate(_dataset_rows(source, setting)), is_from_arrow=True)
    elif to_list := next((getattr(source, name) for name in TO_LIST if hasattr(source, name)), None):
        yield Rows(place, enumerate(to_list()), is_from_arrow=True)
    else:
        raise UsageError(
            f"{setting} is of type {type(source).__name__}. "
            "Give a file, a hub data set, a list, a DataFrame or a datasets.Dataset."
        )


def _refuse_a_file_among_prompts(rows: Sequence[Any], setting: str) -> None:
    """In a short list, it is a list of files with a slip in it."""
    if len(rows) <= 100 and not isinstance(rows, Texts) and all(isinstance(row, str | os.PathLike) for row in rows):
        names = [os.fspath(row) for row in rows]
        found = [name for name in names if suffix(Path(name)) in SUFFIXES and os.path.isfile(name)]
        if 2 * len(found) >= len(names) > 0:
            raise files.missing(Path(next(name for name in names if not _names_data(name))), f"file in {setting}")


def _pandas_rows(table: Any, setting: str) -> Iterator[Any]:
    """Of a DataFrame or a Series. Every kind of missing value becomes None."""
    if table.ndim > 1 and not table.columns.is_unique:
        raise UsageError(
            f"{setting} has two columns called '{table.columns[table.columns.duplicated()][0]}'. Rename one."
        )
    table = table.astype(object).where(table.notna(), None)
    return map(plain, table.rename(columns=str).to_dict("records") if table.ndim > 1 else table.tolist())


def _named(text: str, reading: Reading, splits: Sequence[str]) -> Iterator[Rows]:
    name = _Name.of(text)
    path = Path(name.place)
    if "://" in text:
        raise UsageError(f"'{text}' is a URL. Download the file, or give a hub data set as owner/name.")
    if name.is_on_the_hub or (path.is_dir() and (name.config or any((path / n).exists() for n in SAVED_BY_DATASETS))):
        yield _from_datasets(name, reading, splits)
    elif path.is_dir() or (not path.exists() and glob.has_magic(name.place)):
        yield from (read_file(file, reading) for file in _files(name, splits))
    elif name.config or not path.exists():
        raise files.missing(Path(text) if name.config else path, "data file")
    else:
        yield read_file(path, reading, name.split)


def _files(name: _Name, splits: Sequence[str]) -> list[Path]:
    """In the order of their names. A folder that holds several splits gives only one."""
    folder = Path(name.place) if os.path.isdir(name.place) else None
    pattern = os.path.join(glob.escape(name.place), "**", "*") if folder else name.place
    found = [Path(path) for path in sorted(glob.glob(pattern, recursive=True)) if os.path.isfile(path)]
    if folder:
        asides = ("~$", "readme", "license", "licence", "dataset_info")
        found = [path for path in found if suffix(path) in SUFFIXES and not path.name.lower().startswith(asides)]
    words = {
        path: re.split(r"[^a-z]+", str(path.relative_to(folder) if folder else path.name).lower()) for path in found
    }
    present = [split for split in (*TRAINING_SPLITS, *HELD_OUT_SPLITS) if any(split in own for own in words.values())]
    if name.split or (folder and len(present) > 1):
        split = (name.split or _default_split(name, present, splits)).lower()
        found = [path for path in found if split in words[path]]
    if not found:
        which = f" with '{name.split}' in its name" if name.split else ""
        raise UsageError(f"'{name.place}' has no data file{which}. Check the path; we are in {Path.cwd()}.")
    return found


def _default_split(name: _Name, present: Sequence[str], splits: Sequence[str]) -> str:
    if (split := next((split for split in splits if split in present), None)) is None:
        raise UsageError(f"'{name.place}' has the splits {list(present)}. Name one, as in '{name.place}#{present[0]}'.")
    return split


def _from_datasets(name: _Name, reading: Reading, splits: Sequence[str]) -> Rows:
    import datasets

    try:
        if any(Path(name.place, file).exists() for file in SAVED_BY_DATASETS):
            found = datasets.load_from_disk(name.place)
            found = found[name.split] if name.split else found
        else:
            found = datasets.load_dataset(name.place, name.config, split=name.split)
    except Exception as error:  # it has many kinds
        raise UsageError(
            f"'{name.place}' is no file here in {Path.cwd()}, and cannot be loaded as a data set ({brief(error)}). "
            "Check the path, or write a hub data set as owner/name:config#split."
        ) from error
    split = name.split
    if isinstance(found, Mapping):
        found = found[split := _default_split(name, list(map(str, found)), splits)]
    label = name.place + (f":{name.config}" if name.config else "") + (f"#{split}" if split else "")
    reading.sources.append(f"{label}: a data set")
    return Rows(f"{label}, row {{}}", enumerate(_dataset_rows(found, label)), is_from_arrow=True)


def _dataset_rows(dataset: Any, where: str) -> Iterator[dict[str, Any]]:
    for name, feature in dataset.features.items():
        if re.search(r"\b(Image|Audio|Video)\(", repr(feature)):  # refused here, since reading one would decode it
            batches = dataset.select_columns(name).with_format("arrow").iter(256)
            if any(any(batch[name].to_pylist()) for batch in batches):
                raise UsageError(where + ": ".join(media_refusal(name).args))
    for batch in dataset.with_format(None).iter(4096):
        yield from (dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True))
