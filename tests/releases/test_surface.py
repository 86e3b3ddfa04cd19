"""Whatever a release offered is still there. Each JSON file here is the record of one commit."""

import json
from pathlib import Path

import pytest
from support.surface import PARTS

RECORDS = {path.stem: json.loads(path.read_text()) for path in Path(__file__).parent.glob("*.json")}


@pytest.mark.parametrize("part", PARTS)
def test_nothing_released_is_missing_or_changed(part, tmp_path):
    current = set(PARTS[part](tmp_path))
    assert "bd6a65a" in RECORDS
    for release, record in RECORDS.items():
        assert len(record[part]) > 50
        assert (release, sorted(set(record[part]) - current)) == (release, [])
