"""The entry of each part's process: python -m gpu_check.parts FOLDER PART [ARGUMENT...]."""

import json
import pickle
import sys
from collections.abc import Callable
from pathlib import Path

from head_cost import write_random_head
from random_model import write_random_gguf

from gpu_check import bits, speed
from gpu_check.run import Run
from specrace.backends.gpu.devices import open_runtime
from specrace.backends.gpu.variants import VARIANTS
from specrace.errors import first_line


def find_device(run: Run) -> None:
    for name in [run.device] if run.device else ["cuda:0", "opencl:0"]:
        try:
            info = open_runtime(name).info
        except Exception as error:
            run.report("notes", f"{name} cannot be opened ({first_line(error)}).")
            continue
        if run.variant and not VARIANTS[run.variant].runs_on(info):
            run.report("notes", f"{name} cannot run the variant {run.variant}.")
            continue
        run.remember("device", info)
        return


def write(run: Run, *names: str) -> None:
    """A model gets its name only when it is complete, so that a later run with the same --models may trust it."""
    for name in names:
        if (path := run.path(name)).exists():
            continue
        unfinished = path.with_name(f"unfinished-{path.name}")
        if name == "head":
            (config := run.folder / "head.json").write_text(json.dumps(run.config(name)))
            write_random_head(unfinished, config, str(run.path("8B")))
        else:
            write_random_gguf(unfinished, run.config(name), is_bf16=name == "1.7B")
        unfinished.rename(path)


PARTS: dict[str, Callable[..., None]] = {
    "device": find_device,
    "write": write,
    "8B": speed.measure_8b,
    "head": speed.measure_head,
    "1.7B": speed.measure_1_7b,
    "cases": bits.check_cases,
}

if __name__ == "__main__":
    folder, part, *arguments = sys.argv[1:]
    PARTS[part](pickle.loads(Path(folder, "run.pickle").read_bytes()), *arguments)
