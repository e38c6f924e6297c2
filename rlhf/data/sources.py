"""A data setting → rows: from a file, a folder, a glob, the hub, a `datasets.Dataset` or a list."""

import glob
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from rlhf.data import files
from rlhf.data.formats import SUFFIXES, read_file, suffix
from rlhf.data.rows import Reading, Rows
from rlhf.errors import UsageError, brief

TRAINING_SPLITS, HELD_OUT_SPLITS = ("train",), ("validation", "valid", "val", "dev", "eval", "test")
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


def stored_source(text: str) -> str:
    """Text that finds the same data from any working directory."""
    name = _Name.of(text)
    return text if name.is_on_the_hub else str(Path(name.place).resolve()) + text[len(name.place) :]


def read_rows(source: Any, setting: str, reading: Reading, held_out: bool) -> Iterator[Rows]:
    """`held_out` says which split is taken of a source that has several, if it names none."""
    if isinstance(source, str | os.PathLike):
        yield from _named(os.fspath(source), reading, HELD_OUT_SPLITS if held_out else TRAINING_SPLITS)
    elif isinstance(source, Mapping):
        raise UsageError(f"{setting} is a mapping with the keys {list(source)}. Give one split, or a list of rows.")
    elif isinstance(source, Sequence):
        yield Rows(f"{setting}[{{}}]", enumerate(source))
    elif hasattr(source, "features") and hasattr(source, "__len__"):
        yield Rows(f"{setting}[{{}}]", enumerate(_dataset_rows(source)))
    else:
        raise UsageError(
            f"{setting} is of type {type(source).__name__}. Give a file, a hub data set, a list or a datasets.Dataset."
        )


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
    return Rows(f"{label}, row {{}}", enumerate(_dataset_rows(found)))


def _dataset_rows(dataset: Any) -> Iterator[dict[str, Any]]:
    for batch in dataset.with_format(None).iter(4096):
        yield from (dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True))
