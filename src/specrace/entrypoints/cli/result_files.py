"""The files in which commands save their results. A bad name is refused before a long run, and not after it."""

import os
from collections.abc import Mapping
from pathlib import Path

from specrace.errors import SpecraceError
from specrace.utils.temporary_files import remove_abandoned_files, replace_file

JSON, JSON_LINES, HTML = "JSON", "JSON Lines", "HTML"
_SUFFIXES = {
    JSON: "json",
    JSON_LINES: "jsonl ndjson jsonlines ldjson jl",
    HTML: "html htm",
    "a table": "csv tsv tab psv xlsx xlsm xlsb xls ods numbers",
    "a data file": "parquet pq arrow feather orc avro h5 hdf5 npy npz pkl pickle pt mat rds dta sav msgpack bson",
    "a database": "db sqlite sqlite3 duckdb sql",
    "a compressed file": "gz gzip tgz bz2 xz lzma lz4 zst zstd br zip 7z rar tar",
    "a document": "md markdown rst tex pdf doc docx odt rtf pptx epub ipynb",
    "a picture": "png jpg jpeg gif svg webp",
    "XML": "xml",
    "YAML": "yaml yml",
    "TOML": "toml",
}
_PROMISES = {suffix: kind for kind, suffixes in _SUFFIXES.items() for suffix in suffixes.split()}


def check(flag: str, given: str | None, *formats: str, in_use: Mapping[str, str | None] | None = None) -> None:
    """Refuse a file that cannot be saved. `in_use` maps other flags to their files, which must not be overwritten."""
    if given is None:
        return
    path = Path(given).resolve()
    for other_flag, other in (in_use or {}).items():
        if other is not None and Path(other).resolve() == path:
            raise SpecraceError(f"{flag} would overwrite {given}, which {other_flag} names; choose another file")
    if path.is_dir() or not path.parent.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise SpecraceError(f"{flag} cannot write {given}; name a file in a folder that you can write to")
    check_name(flag, given, *formats)


def check_name(flag: str, given: str, *formats: str, if_it_exists: str = "") -> None:
    """Refuse a name, or a link to one, that promises another format. Any other name, such as `run.7`, is fine.

    `formats` are those that the content fits, the usual one first.
    """
    for path in map(Path, [given, os.path.realpath(given)]):
        stem, dot, suffix = path.name.rstrip(". ").rpartition(".")
        if dot and (promised := _PROMISES.get(suffix.lower(), formats[0])) not in formats:
            own_suffix = f".{_SUFFIXES[formats[0]].split()[0]}"
            better = path.with_name(stem.removesuffix(own_suffix) + own_suffix)
            remedy = f"name it {better}" + (if_it_exists if os.path.isfile(path) else "")  # noqa: PTH113
            raise SpecraceError(f"{flag} writes {formats[0]}, and the name {path} promises {promised}; {remedy}")


def save(given: str, text: str) -> None:
    """An earlier file is replaced only once the new one is complete."""
    path, data = Path(given), text.encode(errors="replace")
    try:
        if path.exists() and not path.is_file():  # The path may be /dev/stdout.
            path.write_bytes(data)
            return
        path = path.resolve()
        remove_abandoned_files(path.parent)
        os.close(replace_file(path, [data]))
    except OSError as error:
        raise SpecraceError(f"cannot write {given} ({error.strerror}); make room, or name another file") from None
