"""Refuses to write a file under a name that promises another format. Any other name, such as `run.7`, is fine."""

import os
from pathlib import Path

from specrace.errors import SpecraceError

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


def check_name(flag: str, given: str | None, *formats: str, if_it_exists: str = "") -> None:
    """`formats` are those that the content fits, the usual one first. A link must not lead to a wrong name either."""
    for path in map(Path, [given, os.path.realpath(given)] if given else []):
        stem, dot, suffix = path.name.rstrip(". ").rpartition(".")
        if dot and (promised := _PROMISES.get(suffix.lower(), formats[0])) not in formats:
            own_suffix = f".{_SUFFIXES[formats[0]].split()[0]}"
            better = path.with_name(stem.removesuffix(own_suffix) + own_suffix)
            remedy = f"name it {better}" + (if_it_exists if os.path.isfile(path) else "")  # noqa: PTH113
            raise SpecraceError(f"{flag} writes {formats[0]}, and the name {path} promises {promised}; {remedy}")
