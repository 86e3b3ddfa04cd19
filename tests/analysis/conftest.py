import dataclasses

import pytest
from support.engines import load
from support.tables import TableBackend
from support.tiny import write_model


@pytest.fixture(scope="session")
def target(tmp_path_factory):
    return load(write_model(tmp_path_factory.mktemp("target")))


@pytest.fixture(scope="session")
def draft(tmp_path_factory):
    return load(write_model(tmp_path_factory.mktemp("draft"), blur=0.2), "q8")


@pytest.fixture(scope="session")
def table_model(target):
    return lambda table: dataclasses.replace(target, backend=TableBackend(table), eos_token_ids=frozenset())
