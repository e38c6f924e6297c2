"""Resolves a data setting to rows.

A source is a file, a folder, a glob, a hub data set, a table in memory, a list of those, or a list of rows.
"""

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
from rlhf.data.formats import SUFFIXES, read_file, rows_of_columns, suffix
from rlhf.data.rows import Reading, Rows, Texts
from rlhf.episode import Prompt
from rlhf.errors import UsageError, brief

log = logging.getLogger(__name__)

TRAINING_SPLITS = ("train",)
HELD_OUT_SPLITS = ("validation", "valid", "val", "dev", "eval", "test")
TO_LIST_METHODS = ("to_dicts", "to_pylist", "to_list", "tolist")  # of Polars, Arrow and NumPy
SAVED_BY_DATASETS = ("state.json", "dataset_dict.json")  # `save_to_disk` writes one of these


class _SourceName(NamedTuple):
    """A parsed `LOCATION[:CONFIG][#SPLIT]`. An existing file whose own name has a colon or a hash is that file."""

    location: str
    config: str | None = None
    split: str | None = None

    @staticmethod
    def parse(text: str) -> "_SourceName":
        if os.path.exists(text):
            return _SourceName(text)
        split = None
        if "#" in text:
            text, _, split = text.rpartition("#")
        location, _, config = text.rpartition(":")
        if location and not os.path.exists(text) and re.fullmatch(r"[\w.-]+", config):
            return _SourceName(location, config, split)
        return _SourceName(text, None, split)

    @property
    def is_on_the_hub(self) -> bool:
        is_repo_id = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", self.location) and suffix(Path(self.location)) not in SUFFIXES
        return bool(is_repo_id) and not os.path.exists(self.location)

    @property
    def is_saved_dataset(self) -> bool:
        return any(Path(self.location, file).exists() for file in SAVED_BY_DATASETS)


def stored_source(text: str | os.PathLike[str]) -> str:
    """The form of a source's name that finds the same data from any working directory."""
    text = os.path.expanduser(text)
    name = _SourceName.parse(text)
    return text if name.is_on_the_hub else str(Path(name.location).resolve()) + text[len(name.location) :]


def is_list_of_sources(source: Any) -> bool:
    """Whether it lists sources rather than rows. One prompt may look like a file's name, but not all of them do."""
    if not isinstance(source, list | tuple) or isinstance(source, Texts) or not source:
        return False
    look_like_sources = all(_names_data(item) if isinstance(item, str) else _is_source(item) for item in source)
    return look_like_sources and not all(map(_is_two_words, source))


def _is_two_words(item: Any) -> bool:
    """Whether it is two words with a slash, such as 'and/or'.

    A hub data set is told from that by a `#split`, a `:config`, or a name such as 'openai/gsm8k'.
    """
    is_two = isinstance(item, str) and re.fullmatch(r"[^\W\d_]+/[^\W\d_]+|\w{1,4}/\w{1,4}", item)
    return bool(is_two) and not os.path.exists(item)


def _is_source(item: Any) -> bool:
    is_table = (hasattr(item, "features") or hasattr(item, "columns")) and not isinstance(item, Prompt)
    return is_table or isinstance(item, os.PathLike)


def _names_data(text: str) -> bool:
    """Whether the text looks like the name of a data file, a folder or glob with data, or a hub data set."""
    name = _SourceName.parse(os.path.expanduser(text))
    has_suffix = suffix(Path(name.location)) in SUFFIXES
    if os.path.isdir(name.location):  # a prompt of one word may happen to be a folder's name too
        return bool(re.search(r"\w", name.location)) and any(
            suffix(path) in SUFFIXES for path in Path(name.location).rglob("*")
        )
    if os.path.exists(name.location) or (
        glob.has_magic(name.location) and "/" in name.location and glob.glob(name.location)
    ):
        return has_suffix or "/" in name.location
    is_hub_name = name.is_on_the_hub and re.match(r"[^/]*[A-Za-z]{2}", name.location)  # and not a fraction
    return bool(has_suffix or is_hub_name) and not re.search(r"\s", name.location)


def read_rows(source: Any, setting: str, reading: Reading, held_out: bool) -> Iterator[Rows]:
    """Yields the rows of each file or data set. `held_out` picks the default split of a source that has several."""
    origin_format = f"{setting}[{{}}]"
    if isinstance(source, str | os.PathLike):
        yield from _read_named(os.path.expanduser(source), reading, HELD_OUT_SPLITS if held_out else TRAINING_SPLITS)
    elif isinstance(source, Mapping):
        raise UsageError(f"{setting} is a mapping with the keys {list(source)}. Give one split, or a list of rows.")
    elif is_list_of_sources(source):
        for index, item in enumerate(source):
            yield from read_rows(item, f"{setting}[{index}]", reading, held_out)
    elif isinstance(source, Sequence):
        _refuse_a_file_among_prompts(source, setting)
        if source and not isinstance(source, Texts) and all(_is_two_words(row) and _names_data(row) for row in source):
            log.warning(f"{setting} is read as prompts. If they are hub data sets, write one as '{source[0]}#train'.")
        yield Rows(origin_format, enumerate(source))
    elif hasattr(source, "iloc"):
        yield Rows(origin_format, enumerate(_pandas_rows(source, setting)), is_from_arrow=True)
    elif hasattr(source, "features") and hasattr(source, "__len__"):
        yield Rows(origin_format, enumerate(_dataset_rows(source, setting)), is_from_arrow=True)
    else:
        methods = [name for name in TO_LIST_METHODS if hasattr(source, name)]
        if not methods:
            raise UsageError(
                f"{setting} is of type {type(source).__name__}. "
                "Give a file, a hub data set, a list, a DataFrame or a datasets.Dataset."
            )
        yield Rows(origin_format, enumerate(getattr(source, methods[0])()), is_from_arrow=True)


def _refuse_a_file_among_prompts(rows: Sequence[Any], setting: str) -> None:
    """A short list that is mostly existing data files is a list of files with a typo, and not of prompts."""
    if len(rows) <= 100 and not isinstance(rows, Texts) and all(isinstance(row, str | os.PathLike) for row in rows):
        names = [os.fspath(row) for row in rows]
        existing = [name for name in names if suffix(Path(name)) in SUFFIXES and os.path.isfile(name)]
        if 2 * len(existing) >= len(names) > 0:
            raise files.missing(Path(next(name for name in names if not _names_data(name))), f"file in {setting}")


def _pandas_rows(table: Any, setting: str) -> Iterator[Any]:
    """The rows of a DataFrame or a Series. Every kind of missing value becomes None."""
    if table.ndim > 1 and not table.columns.is_unique:
        raise UsageError(
            f"{setting} has two columns called '{table.columns[table.columns.duplicated()][0]}'. Rename one."
        )
    table = table.astype(object).where(table.notna(), None)
    return map(plain, table.rename(columns=str).to_dict("records") if table.ndim > 1 else table.tolist())


def _read_named(text: str, reading: Reading, splits: Sequence[str]) -> Iterator[Rows]:
    name = _SourceName.parse(text)
    path = Path(name.location)
    if "://" in text:
        raise UsageError(f"'{text}' is a URL. Download the file, or give a hub data set as owner/name.")
    if name.is_on_the_hub or (path.is_dir() and (name.config or name.is_saved_dataset)):
        yield _from_datasets(name, reading, splits)
    elif path.is_dir() or (not path.exists() and glob.has_magic(name.location)):
        for file in _matching_files(name, splits):
            yield read_file(file, reading)
    elif name.config or not path.exists():
        raise files.missing(Path(text) if name.config else path, "data file")
    else:
        yield read_file(path, reading, name.split)


def _matching_files(name: _SourceName, splits: Sequence[str]) -> list[Path]:
    """The data files of a folder or a glob, sorted by name. A folder that holds several splits gives only one."""
    folder = Path(name.location) if os.path.isdir(name.location) else None
    pattern = os.path.join(glob.escape(name.location), "**", "*") if folder else name.location
    paths = [Path(path) for path in sorted(glob.glob(pattern, recursive=True)) if os.path.isfile(path)]
    if folder:
        not_data = ("~$", "readme", "license", "licence", "dataset_info")
        paths = [path for path in paths if suffix(path) in SUFFIXES and not path.name.lower().startswith(not_data)]
    words = {
        path: re.split(r"[^a-z]+", str(path.relative_to(folder) if folder else path.name).lower()) for path in paths
    }
    present = [
        split
        for split in (*TRAINING_SPLITS, *HELD_OUT_SPLITS)
        if any(split in path_words for path_words in words.values())
    ]
    if name.split or (folder and len(present) > 1):
        split = (name.split or _default_split(name, present, splits)).lower()
        paths = [path for path in paths if split in words[path]]
    if not paths:
        which = f" with '{name.split}' in its name" if name.split else ""
        raise UsageError(f"'{name.location}' has no data file{which}. Check the path; we are in {Path.cwd()}.")
    return paths


def _default_split(name: _SourceName, present: list[str], splits: Sequence[str]) -> str:
    for split in splits:
        if split in present:
            return split
    raise UsageError(f"'{name.location}' has the splits {present}. Name one, as in '{name.location}#{present[0]}'.")


def _from_datasets(name: _SourceName, reading: Reading, splits: Sequence[str]) -> Rows:
    import datasets

    try:
        if name.is_saved_dataset:
            dataset = datasets.load_from_disk(name.location)
            dataset = dataset[name.split] if name.split else dataset
        else:
            dataset = datasets.load_dataset(name.location, name.config, split=name.split)
    except Exception as error:  # `datasets` raises many kinds
        raise UsageError(
            f"'{name.location}' is no file here in {Path.cwd()}, and cannot be loaded as a data set ({brief(error)}). "
            "Check the path, or write a hub data set as owner/name:config#split."
        ) from error
    split = name.split
    if isinstance(dataset, Mapping):
        split = _default_split(name, list(map(str, dataset)), splits)
        dataset = dataset[split]
    label = name.location + (f":{name.config}" if name.config else "") + (f"#{split}" if split else "")
    reading.sources.append(f"{label}: a data set")
    return Rows(f"{label}, row {{}}", enumerate(_dataset_rows(dataset, label)), is_from_arrow=True)


def _dataset_rows(dataset: Any, where: str) -> Iterator[dict[str, Any]]:
    for name, feature in dataset.features.items():
        if re.search(r"\b(Image|Audio|Video)\(", repr(feature)):  # refused here, since reading one would decode it
            batches = dataset.select_columns(name).with_format("arrow").iter(256)
            if any(any(batch[name].to_pylist()) for batch in batches):
                raise UsageError(where + ": ".join(media_refusal(name).args))
    for batch in dataset.with_format(None).iter(4096):
        yield from rows_of_columns(batch)
