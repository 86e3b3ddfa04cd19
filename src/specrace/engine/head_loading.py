# MOVED: the whole file is the old interface of speculation/heads/loading.py.
import contextlib
import os
from typing import Any

from specrace.errors import SpecraceError
from specrace.speculation.heads import loading
from specrace.speculation.heads.checkpoint import HeadCheckpoint


def open_head(name: object) -> tuple[HeadCheckpoint, str] | None:
    if isinstance(name, str | os.PathLike):
        with contextlib.suppress(SpecraceError):
            found = HeadCheckpoint.open(name)
            if found and (method := loading.method_of(found.config, has_tokenizer=found.has_tokenizer)):
                return found, method
    return None


class SeparateHead(loading.SeparateHead):
    def __init__(self, checkpoint: HeadCheckpoint, method: str, target: Any) -> None:
        super().__init__(checkpoint, method)
        if spec := getattr(target, "spec", None):
            self.check(target.name, spec)


class MtpHead(loading.MtpHead):
    def __init__(self, target: Any) -> None:
        super().__init__(target.name, target.checkpoint)

    @staticmethod
    def may_exist(target: Any) -> bool:
        return loading.MtpHead.may_exist(getattr(target, "checkpoint", target))
