"""From the flags of `specrace serve` and its config file to the models that it offers."""

import os
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from specrace.backends.loader import load_configs
from specrace.checkpoints import layout
from specrace.checkpoints.downloads import task_of
from specrace.engine.receipts import public_name
from specrace.entrypoints.cli.config_file import ConfigFile
from specrace.entrypoints.cli.engine_options import DEFAULT_MODEL, engine_config, with_user_code
from specrace.entrypoints.cli.flags import Flags
from specrace.entrypoints.cli.request_options import PromptFormat, sampling_params
from specrace.entrypoints.server.catalog import ModelEntry
from specrace.entrypoints.server.defaults import RequestDefaults
from specrace.errors import SpecraceError
from specrace.sampling.params import changed_fields
from specrace.speculation.speculative_config import SpeculativeConfig
from specrace.tokenizer.chat_template import read_template
from specrace.utils.hub_urls import model_name

# These describe one model, and would make the replies of an unnamed one wrong.
_OWN_FLAGS = dict.fromkeys(["tokenizer", "chat_template", "acceptance"])


class ServedModels:
    """A flag that was typed wins over a model's table in the file, and that over the file's top."""

    def __init__(self, flags: Flags, typed: Flags, file: ConfigFile | None) -> None:
        """`flags` has all the common values, and `typed` those from the command line."""
        self._flags, self._typed, self._file = flags, typed, file
        tables = {} if file is None else file.models
        names = flags["model"] or [DEFAULT_MODEL]
        keys = [self._table_for(name) for name in names]
        self.named = [
            self._entry(*pair, is_first=not index) for index, pair in enumerate(zip(names, keys, strict=True))
        ]
        unnamed = [] if "model" in typed else [key for key in tables if key not in keys]
        self.others = [self._entry(key, key, is_first=False) for key in unnamed]
        self.for_downloads = None
        is_open = not flags["model"] and not flags["tensor_parallel"]
        if is_open if flags["all_downloaded"] is None else flags["all_downloaded"]:
            self.for_downloads = self._settings("", {**flags, **_OWN_FLAGS, "model": None, "tree": self._common_tree})
        if (self.others or self.for_downloads or len(names) > 1) and flags["tensor_parallel"]:
            raise SpecraceError("--tensor-parallel serves one model; name just one")

    @property
    def _common_tree(self) -> str:
        """An optimal tree is made for one model's rates of acceptance."""
        return "auto" if self._flags["tree"].startswith("optimal:") else str(self._flags["tree"])

    def _table_for(self, name: str) -> str | None:
        """Return the key of the table that has this model, by its name, an alias or its place."""
        if self._file is None:
            return None
        tables, beside = self._file.models, self._file.beside
        found = [key for key, table in tables.items() if name in (key, *table.get("aliases", ()))]
        found += [key for key in tables if "model" not in tables[key] and _place(beside(key)) == _place(name)]
        return next(iter(found), None)

    def _entry(self, name: str, key: str | None, *, is_first: bool) -> ModelEntry:
        table = {} if self._file is None or key is None else self._file.models[key]
        if self._file is not None and key is not None:
            name = table["model"][-1] if table.get("model") else self._file.beside(key)
        flags = {**self._flags, **table, **self._typed, "model": name}
        entry = self._settings(key, flags)
        own_name = public_name(entry.config.model)
        # The flag names the first model, and a table that has a `model` has a name of its own.
        shown = (flags if is_first else table).get("served_model_name") or (table.get("model") and key) or own_name
        others = [*table.get("aliases", ()), *filter(None, [key]), own_name, entry.config.model]
        return replace(entry, name=shown, other_names=others, task=task_of(entry.config.model))

    def _settings(self, key: str | None, flags: dict[str, Any]) -> ModelEntry:
        """Check all that can be checked now, so that a model that is loaded much later does not fail on a typo."""
        with nullcontext() if self._file is None else self._file.naming_lines(key, self._typed):
            config = engine_config(flags)
            if config.tree.startswith("optimal:") and config.acceptance is None:
                cause = "calibrating optimal:K for each new temperature would stall all clients"
                raise SpecraceError(f"{cause}; add --acceptance")
            load_configs(config := with_user_code(config))
            SpeculativeConfig(config)
            if config.chat_template is not None:
                read_template(config.chat_template)
            params, prompts = sampling_params(flags), PromptFormat(flags)
        defaults = RequestDefaults(
            sampling=changed_fields(params), opening=prompts.opening, variables=prompts.variables
        )
        return ModelEntry(name="", config=config, defaults=defaults)


def _place(name: str) -> str:
    return os.path.realpath(path) if (path := layout.expanded(name)).exists() else str(model_name(name))
