"""Compares logits with the CPU's and with the pinned digests, and reads compute-sanitizer's verdict."""

import importlib.resources
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import test_known_bits as known  # type: ignore[import-not-found]
from numpy.typing import NDArray
from support.native import score  # type: ignore[import-not-found]

from gpu_check.run import Result, Run, on_cpu
from specrace.backends.base import Backend
from specrace.backends.gpu.devices import open_runtime
from specrace.backends.gpu.variants import PLAIN, VARIANTS, Tuning
from specrace.backends.head_ops import head_ops_of
from specrace.errors import DeviceError

Logits = dict[str, NDArray[np.float32]]
# Together these reach every kernel. The first three are enough for that, and the others add formats and long texts.
_FEW = "qwen3_5_moe q4", "gemma4_e q4", "lfm2_moe q4", "Q4_K stored", "Q6_K stored", "bf16", "ministral BF16"


class Case(NamedTuple):
    name: str
    write: Any
    arguments: tuple[str, ...]
    digest: str
    variant: str | None = None


def cases(run: Run, row: str) -> list[Case]:
    """The row "digests" has all models under the device's tuning. The others have a few under every variant."""
    families = {
        (name, weights): digest
        for name, digests in known.FAMILY_LOGITS.items()
        for weights, digest in zip(("stored", "q4"), digests, strict=True)
    }
    tables = {
        known.format_case: {(name,): digest for name, digest in known.LOGITS.items()},
        known.denormal_case: known.DENORMAL_LOGITS,
        known.long_case: known.LONG_LOGITS,
        known.gguf_case: known.GGUF_LOGITS,
        known.family_case: families,
    }
    pinned = {" ".join(key): (write, key, digest) for write, table in tables.items() for key, digest in table.items()}
    if row == "digests":
        return [Case(name, *pinned[name]) for name in (["bf16", "Q4_K stored"] if run.is_tiny else pinned)]
    variants = [name for name, variant in VARIANTS.items() if variant.runs_on(run.recall("device"))]
    variants, few = ([PLAIN], _FEW[:3]) if run.is_tiny else (variants, _FEW)
    return [Case(f"{name} under {variant}", *pinned[name], variant) for name in few for variant in variants]


def tree_of(first_slot: int, num_rows: int) -> tuple[range, list[int]]:
    """Return the tokens and the parents of a binary tree."""
    return range(num_rows), [first_slot + (node - 1) // 2 for node in range(num_rows)]


def logits_of(backend: Backend, prompt: list[int]) -> Logits:
    cache = backend.new_cache()
    logits = {"prompt": score(backend, cache, prompt), "tree": score(backend, cache, *tree_of(len(prompt), 16))}
    cache.keep(len(prompt) + 12)  # The slots of this branch must move.
    return logits | {"step": score(backend, cache, [1])}


def differences(found: Logits, expected: Logits) -> Iterator[str]:
    for name, values in expected.items():
        if not np.isfinite(values).all():
            yield f"the CPU's logits of the {name} are not finite"
        elif count := np.count_nonzero(found[name].view(np.uint32) != values.view(np.uint32)):
            yield f"{count:,} logits of the {name} differ, by up to {np.abs(found[name] - values).max():.2g}"


def compare_shape(run: Run, name: str, backend: Backend) -> None:
    """The real prompt reaches into a second segment of attention."""
    prompt = known.squares(run.size(300, 8), backend.vocab_size)
    expected = logits_of(on_cpu(run.path(name)), prompt)
    faults = "; ".join(differences(logits_of(backend, prompt), expected))
    run.report(f"{name} logits", faults or f"all {sum(each.size for each in expected.values()):,} equal", not faults)


def check_cases(run: Run, row: str, shard: str, num_shards: str) -> None:
    """The shards share the device, which would spoil any measurement, so they reuse the real shapes' tunings."""
    own, floats = run.recall("8B tuning"), run.recall("1.7B tuning")
    own = own._replace(floats=floats.floats) if own and floats else own or floats
    runtime = open_runtime(str(run.device))
    for case in cases(run, row)[int(shard) :: int(num_shards)]:
        with mock.patch.object(runtime, "record", wraps=runtime.record) as record:
            try:
                faults = _faults_of(run, case, Tuning.of(case.variant) if case.variant else own)
            except DeviceError as error:  # One variant may fail to compile, and the others should still be tried.
                faults = [str(error)]
        run.report(row, f"{case.name}: {'; '.join(faults)}", not faults)
        if row == "variants":
            run.report("kernels", " ".join({launch.kernel for call in record.mock_calls for launch in call.args[0]}))


def _faults_of(run: Run, case: Case, tuning: Tuning | None) -> list[str]:
    with tempfile.TemporaryDirectory(dir=run.folder) as folder:
        path, weights, text = case.write(Path(folder), *case.arguments)
        backends = run.load(path, weights, tuning).backend, on_cpu(path, weights, 1)
        found, expected = (logits_of(backend, text) | _looked_up(backend) for backend in backends)
    if faults := list(differences(found, expected)):
        return faults
    return [] if known.digest(found["prompt"]) == case.digest else ["the device and the CPU both miss the digest"]


def _looked_up(backend: Backend) -> Logits:
    """Only heads read rows of a matrix on the device."""
    ops = head_ops_of(backend, "stored")
    return {"output layer's rows": ops.to_host(ops.output_layer.look_up([1, 40]))}


def kernels_reached(run: Run) -> Result:
    files = (importlib.resources.files("specrace.backends.gpu") / "kernels").iterdir()
    kernels = {name for file in files for name in re.findall(r"^KERNEL (\w+)", file.read_text(), re.MULTILINE)}
    missed = kernels.difference(*(result.text.split() for result in run.results("kernels")))
    return Result("kernels", f"not {', '.join(sorted(missed))}" if missed else f"all {len(kernels)}", not missed)


def sanitizer_verdict(log: str) -> tuple[str, bool | None]:
    """Only a summary without findings is a pass. A run that was cut short has no summary, but may have findings."""
    if "Device not supported" in log:
        return "compute-sanitizer does not support this device", None
    if finding := re.search(
        r"^=+ (Invalid .*|.*(?:Race reported|hazard detected).*|.*SUMMARY: [1-9].*)", log, re.MULTILINE
    ):
        return finding[1], False
    return ("no error", True) if "SUMMARY: 0 " in log else ("compute-sanitizer gave no summary", None)
