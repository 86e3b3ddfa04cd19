"""Decides which kernels a device is trusted with, and remembers that for its driver and this release."""

import functools
import hashlib
import itertools
import json
import logging
import os
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from specrace import _native
from specrace.backends.gpu.check import check_model
from specrace.backends.gpu.child import Child
from specrace.backends.gpu.miniature import Miniature
from specrace.backends.gpu.runtime import DeviceInfo
from specrace.backends.gpu.tuning import FORMATS, Speed, table_from, time_cpu, time_variant
from specrace.backends.gpu.variants import PLAIN, VARIANTS, Tuning
from specrace.checkpoints.hub_cache import assets_folder
from specrace.errors import DeviceError
from specrace.utils.extras import release
from specrace.utils.temporary_files import replace_file

_log = logging.getLogger("specrace")
_VERSION = "v1"


@dataclass
class Verdict:
    """What is known of one device. Its survey checks and times each variant, and then each model brings trials."""

    sizes: list[int]  # These are the sizes of work-group that have not failed. Without any, the device has.
    seconds: dict[str, dict[str, list[float]]] = field(default_factory=dict)  # They go by kind, variant and rows.
    cpu: list[float] = field(default_factory=list)
    faults: dict[str, str] = field(default_factory=dict)  # For each thing that was dropped, this says why.
    trials: dict[str, str] = field(default_factory=dict)  # For each trial's digest, this has the fault or "".

    @property
    def speed(self) -> Speed:
        times = self.seconds["quantized"].values()
        return Speed.of(min(own[0] for own in times), min(own[-1] for own in times))

    @property
    def beats_cpu(self) -> bool:
        return all(own > cpu for own, cpu in zip(self.speed, self.cpu, strict=True))


class Examiner:
    """Its methods raise `DeviceError` if the device fails altogether, and `InconclusiveError` if they cannot tell."""

    def __init__(self, device: DeviceInfo, child: Child, *, starts_afresh: bool = False) -> None:
        self._device, self._child, self._has_told = device, child, False
        identity = device.name, device.label, device.driver  # Some drivers give another size of memory every time.
        self._key = _digest(repr((identity, release(), _native.ARITHMETIC_VERSION, _sources_digest())))
        self._verdict = None if starts_afresh else _KNOWN.get(self._key) or _read(self._key)

    def survey(self) -> Verdict:
        if self._verdict is None:
            self._tell("Checking and timing %s (%s), which can take a few minutes; the result is remembered")
            self._save(self._surveyed())
        assert self._verdict
        if not self._verdict.sizes:
            raise DeviceError(next(iter(self._verdict.faults.values()), "its work-groups are too small"))
        return self._verdict

    def tuning_for(self, miniature: Miniature) -> Tuning:
        """Try the fastest kernels. If they fail, start again from the plainest, and change one thing at a time."""
        verdict = self.survey()
        fault = functools.partial(self._fault, verdict, miniature)
        fastest = Tuning(
            table_from(verdict.seconds["quantized"]), table_from(verdict.seconds["floats"]), verdict.sizes[0]
        )
        if not any(map(fault, trials_of(fastest))):
            return fastest
        plain = [Tuning.of(PLAIN, threads) for threads in verdict.sizes]
        base = next((own for own in plain if not fault(own, f"work-groups of {own.threads}")), None)
        if base is None:
            raise DeviceError(fault(plain[0]))
        if not fault(faster := base._replace(has_plain_attention=False), "attention by segments"):
            base = faster
        tables = []
        for kind in FORMATS:
            seconds = dict(verdict.seconds[kind])
            while failed := [
                name
                for name in dict.fromkeys(table_from(seconds).values())
                if fault(base._replace(**{kind: {1: name}}), f"{name} ({kind})")  # type: ignore[arg-type]
            ]:
                del seconds[failed[0]]
            tables.append(table_from(seconds))
        return base._replace(quantized=tables[0], floats=tables[1])

    def _surveyed(self) -> Verdict:
        device, child = self._device, self._child
        largest = device.max_threads if device.is_gpu else min(device.max_threads, 64)
        verdict = Verdict([size for size in (256, 64, 32) if size <= largest][:2])
        while verdict.sizes and not verdict.seconds:
            try:
                times = {kind: child.call(time_variant, device.name, PLAIN, verdict.sizes[0], kind) for kind in FORMATS}
                verdict.seconds = {kind: {PLAIN: own} for kind, own in times.items()}
            except DeviceError as error:
                verdict.faults[f"work-groups of {verdict.sizes.pop(0)}"] = str(error)
        for (name, variant), (kind, seconds) in itertools.product(VARIANTS.items(), verdict.seconds.items()):
            try:
                if name != PLAIN and variant.runs_on(device):
                    seconds[name] = child.call(time_variant, device.name, name, verdict.sizes[0], kind)
            except DeviceError as error:
                verdict.faults[f"{name} ({kind})"] = str(error)
        if verdict.sizes:
            verdict.cpu = list(child.call(time_cpu))
        return verdict

    def _fault(self, verdict: Verdict, miniature: Miniature, trial: Tuning, suspect: str = "") -> str:
        key, before = _digest(repr((miniature, trial))), asdict(verdict)
        if key not in verdict.trials:
            self._tell("Checking %s (%s) with this model's kernels; the result is remembered")
            try:
                self._child.call(check_model, self._device.name, miniature, trial)
                verdict.trials[key] = ""
            except DeviceError as error:
                verdict.trials[key] = str(error)
        if suspect and verdict.trials[key]:
            verdict.faults.setdefault(f"{suspect}, for some models", verdict.trials[key])
        if asdict(verdict) != before:
            self._save(verdict)
        return verdict.trials[key]

    def _tell(self, notice: str) -> None:
        if not self._has_told:
            _log.info(notice, self._device.name, self._device.label)
        self._has_told = True

    def _save(self, verdict: Verdict) -> None:
        self._verdict = _KNOWN[self._key] = verdict
        text = json.dumps(asdict(verdict))
        with suppress(OSError, ValueError):
            os.close(replace_file(_path(self._key), [f"{_digest(text)}\n{text}".encode()], flush=False))


_KNOWN: dict[str, Verdict] = {}  # These spare a draft the survey where nothing can be written.


def trials_of(tuning: Tuning) -> list[Tuning]:
    """Return tunings that do not depend on the rows, and that together use every program that this one can."""
    quantized, floats = (list(dict.fromkeys(table.values())) for table in (tuning.quantized, tuning.floats))
    return [
        tuning._replace(quantized={1: first or quantized[0]}, floats={1: second or floats[0]})
        for first, second in itertools.zip_longest(quantized, floats)
    ]


def _read(key: str) -> Verdict | None:
    """A file starts with a checksum, since a damaged one could vouch for a device that has failed."""
    with suppress(OSError, ValueError):
        checksum, _, text = _path(key).read_text().partition("\n")
        if checksum == _digest(text):
            return Verdict(**json.loads(text))
    return None


def _path(key: str) -> Path:
    return assets_folder("devices", _VERSION) / key


@functools.cache
def _sources_digest() -> str:
    """A clone changes its kernels, their macros and the compilers' options without a new release."""
    folder = Path(__file__).parent
    files = sorted([*folder.glob("*.py"), *folder.glob("kernels/*.h"), *folder.glob("kernels/*.cl")])
    return _digest(repr([file.read_bytes() for file in files]))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]
