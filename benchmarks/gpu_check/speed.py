"""Times the real shapes. Every figure is a median, after a run that compiles and records whatever it needs."""

import importlib.util
import statistics
import time
import weakref
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any, cast
from unittest import mock

from head_cost import DEPTH, timed
from support.native import make_input, some_tokens  # type: ignore[import-not-found]

from gpu_check.bits import compare_shape, tree_of
from gpu_check.run import Run, on_device
from specrace import Engine, SamplingParams
from specrace.analysis.replay import prefill
from specrace.backends.base import Cache
from specrace.backends.gpu.devices import open_runtime
from specrace.backends.gpu.gpu_backend import GpuBackend
from specrace.backends.gpu.recording import Recording
from specrace.backends.gpu.runtime import Launch, Runtime
from specrace.backends.gpu.stack import Job
from specrace.backends.model import Model
from specrace.backends.token_cache import PREFILL_CHUNK_TOKENS
from specrace.config import EngineConfig
from specrace.engine.api import core_of, engine_over
from specrace.engine.core import EngineCore
from specrace.errors import first_line
from specrace.outputs import Stats
from specrace.speculation.speculative_config import LoadedModels


def median_of(run: Run, measure: Callable[[], float], count: int = 15) -> float:
    measure()
    return statistics.median(measure() for _ in range(run.size(count, 1)))


def seconds(work: Callable[[], object]) -> float:
    started_s = time.perf_counter()
    work()
    return time.perf_counter() - started_s


def call(backend: GpuBackend, cache: Cache, num_rows: int, *, is_prompt: bool = False) -> None:
    """Run a tree or a chunk of a prompt, and take it back."""
    length = len(cache)
    rows = (range(num_rows), None, []) if is_prompt else tree_of(length, num_rows)
    backend.forward([make_input(cache, *rows)])
    cache.trim(length)


def filled(backend: GpuBackend, length: int) -> Cache:
    return prefill(backend, some_tokens(length + 1, backend.vocab_size)).cache


def generate(engine: Engine, prompt_length: int, num_tokens: int) -> Stats:
    engine.clear_cache()
    params = SamplingParams(temperature=0, max_tokens=num_tokens, ignore_eos=True)
    return engine.generate(some_tokens(prompt_length), params).stats


def plain_engine(model: Model) -> Engine:
    return engine_over(EngineCore(LoadedModels(model), EngineConfig()))


def decoding_speed(run: Run, engine: Engine) -> float:
    return median_of(run, lambda: generate(engine, run.size(200, 8), run.size(64, 4)).tokens_per_s, 3)


def load_and_compare(run: Run, name: str) -> Model:
    started_s, model = time.perf_counter(), run.load(run.path(name))
    backend = on_device(model)
    (stack,) = backend.stages.stacks
    run.remember(f"{name} tuning", stack.gpu.tuning)
    loaded = f"{name} loaded in {time.perf_counter() - started_s:.0f} s"
    run.report(
        "notes",
        f"{loaded}, with {len(stack.layers)} of {backend.num_layers} layers on the device and {stack.gpu.tuning}.",
    )
    compare_shape(run, name, backend)
    return model


def measure_8b(run: Run) -> None:
    runtime, sizes = open_runtime(str(run.device)), dict[int, int]()

    def allocate(num_bytes: int, real: Any = runtime.allocate, **options: bool) -> object:
        sizes[id(buffer := real(num_bytes, **options))] = num_bytes
        weakref.finalize(buffer, sizes.pop, id(buffer))
        return buffer

    with mock.patch.object(runtime, "allocate", allocate):
        backend = on_device(model := load_and_compare(run, "8B"))
    short = filled(backend, run.size(200, 8))
    step, tree = partial(call, backend, short, 1), partial(call, backend, short, 16)
    measure_host(run, backend, step)
    with plain_engine(model) as engine:
        speed = decoding_speed(run, engine)
        run.report("decoding", f"{speed:,.1f} tokens/s", speed >= 200)
        speed = run.size(512, 32) / median_of(run, lambda: generate(engine, run.size(512, 32), 1).prefill_s, 3)
        run.report("prefill", f"{speed:,.0f} tokens/s", speed >= 6000)

    def compare(row: str, work: Callable[[], None], bar: float) -> None:
        own_s, step_s = (median_of(run, partial(seconds, each)) for each in (work, step))
        run.report(
            row, f"{own_s / step_s:.2f}x ({own_s * 1e3:.2f} ms against {step_s * 1e3:.2f})", own_s <= bar * step_s
        )

    compare("rows", tree, 1.5)
    chunk = partial(call, backend, short, run.size(PREFILL_CHUNK_TOKENS, 32), is_prompt=True)
    for title, work in {"one row": step, "16 rows": tree, "a chunk of a prompt": chunk}.items() if run.profiles else ():
        profile(run, backend, title, work, sizes)
    late_step = partial(call, backend, filled(backend, run.size(8000, 64)), 1)
    compare("context", late_step, 1.4)
    if run.profiles:
        profile(run, backend, "one row after the long context", late_step, sizes)


def recording_key(backend: GpuBackend, work: Callable[[], None]) -> tuple[Any, ...]:
    """Make a call, and return the arguments with which it asked for its recording."""
    (stack,) = backend.stages.stacks
    with mock.patch.object(stack, "recording", wraps=stack.recording) as recording:
        work()
    return recording.call_args.args


def measure_host(run: Run, backend: GpuBackend, step: Callable[[], None]) -> None:
    (stack,), (_, num_rows, _, sizes) = backend.stages.stacks, recording_key(backend, step)
    count = len(stack.recording(Job("hidden"), num_rows, 0, sizes).steps) / len(stack.layers)
    run.report("launches", f"{count:.3g}", count <= 8)
    times_s = [host_times(stack.gpu.runtime, step) for _ in range(run.size(15, 2))]
    wall_s, thread_s = map(statistics.median, zip(*times_s, strict=True))
    graph = ", but with a graph, as always on CUDA" if stack.gpu.runtime.info.name.startswith("cuda") else ""
    run.report("host", f"{wall_s * 1e3:.2f} ms ({thread_s * 1e3:.2f} of CPU time){graph}", wall_s < 2e-3)


def host_times(runtime: Runtime, work: Callable[[], None]) -> tuple[float, float]:
    """Return the time outside `wait`, on the clock and for this thread. The work must have been done once before.

    A driver for processors is held back until that wait, since its threads would compete with this one.
    """
    gate, waits_s, real_wait = None, [(0.0, 0.0)], runtime.wait
    if not runtime.info.is_gpu:
        import pyopencl as cl

        queue = cast(Any, runtime)._queue
        cl.enqueue_barrier(queue, wait_for=[gate := cl.UserEvent(queue.context)])

    def clocked(work: Callable[[], None]) -> tuple[float, float]:
        started_s = time.thread_time()
        return seconds(work), time.thread_time() - started_s

    def wait() -> None:
        if gate is not None and len(waits_s) == 1:
            gate.set_status(cl.command_execution_status.COMPLETE)
        real_wait()

    with mock.patch.object(runtime, "wait", lambda: waits_s.append(clocked(wait))):
        wall_s, thread_s = clocked(work)
    return wall_s - sum(wall for wall, _ in waits_s), thread_s - sum(thread for _, thread in waits_s)


def profile(run: Run, backend: GpuBackend, title: str, work: Callable[[], None], sizes: dict[int, int]) -> None:
    """The like launches of all layers run together, since one matrix alone would stay in the device's cache."""
    (stack,), kinds = backend.stages.stacks, defaultdict[tuple[Any, ...], list[Launch]](list)
    launches = [step for step in stack.recording(*recording_key(backend, work)).steps if isinstance(step, Launch)]
    for launch in launches:
        weight_bytes = sum(sizes.get(buffer, 0) for buffer in set(map(id, launch.arguments)))
        kinds[launch.kernel, launch.groups, weight_bytes * (launch.kernel == "multiply"), launch.program].append(launch)

    def replay_s(steps: list[Launch]) -> float:
        repeats, runtime = max(1, run.size(128, 1) // len(steps)), stack.gpu.runtime
        recording = Recording(runtime, steps * repeats)

        def replay() -> None:
            recording.replay()
            runtime.wait()

        return median_of(run, partial(seconds, replay), 5) / repeats

    lines = [f"\nThe {len(launches)} launches for {title} take {replay_s(launches) * 1e3:.3f} ms in their order."]
    lines += [
        f"{'kernel':<24}{'groups':>16}{'threads':>8}{'count':>6}{'each, us':>12}{'all, ms':>10}{'MB':>8}{'GB/s':>8}"
    ]
    for (kernel, groups, num_bytes, program), steps in kinds.items():
        each_s, shape = replay_s(steps) / len(steps), "x".join(map(str, groups))
        weights = f"{num_bytes / 1e6:8.1f}{num_bytes / each_s / 1e9:8.1f}" if num_bytes else ""
        times = f"{each_s * 1e6:12.1f}{each_s * len(steps) * 1e3:10.3f}"
        lines += [f"{kernel:<24}{shape:>16}{program.threads:8}{len(steps):6}{times}{weights}"]
    run.report("notes", "\n".join(lines))


def measure_head(run: Run) -> None:
    """A step includes drawing its candidates. A round's forward passes are the target's and the head's."""
    with run.tuned():
        engine = Engine(
            run.path("8B"),
            run.path("head"),
            backend="gpu",
            device=run.device,
            tree=f"chain:{DEPTH}",
            max_model_len=8192,
        )
    core, steps_s, passes_s = core_of(engine), list[float](), list[float]()
    on_device(core.target)
    call_s, drafter = 1 / decoding_speed(run, plain_engine(core.target)), cast(Any, core._drafter)
    decode = partial(generate, engine, run.size(200, 8), run.size(64, 8))
    decode()
    (head,) = drafter._models
    drafter._expand, head.expand = timed(drafter._expand, steps_s), timed(head.expand, passes_s)
    stats = decode()
    step_s, rest_s = statistics.median(steps_s), stats.decode_s - stats.target_s - sum(passes_s)
    run.report("head", f"{step_s / call_s:.1%} ({step_s * 1e3:.2f} ms)", step_s <= 0.12 * call_s)
    rest = f"{rest_s / stats.decode_s:.1%} ({rest_s / stats.target_calls * 1e3:.2f} ms, with {DEPTH} guesses)"
    run.report("round", rest, rest_s <= 0.15 * stats.decode_s)


def measure_1_7b(run: Run) -> None:
    with plain_engine(load_and_compare(run, "1.7B")) as engine:
        speed = decoding_speed(run, engine)
    run.report("notes", f"1.7B decodes {speed:,.1f} tokens/s.")
    try:
        device, where = torch_device(run)
        other = transformers_speed(run, device)
    except Exception as error:  # A fault of another package is no fault of the device.
        run.report("transformers", f"skipped: {first_line(error)}")
    else:
        run.report(
            "transformers",
            f"{speed / other:.2f}x ({speed:,.1f} tokens/s against {other:,.1f} on {where})",
            speed >= 3 * other,
        )


def torch_device(run: Run) -> tuple[str, str]:
    """Return the device, and a name that shows whether it is the same GPU."""
    if not run.recall("device").is_gpu:
        raise LookupError("the device is not a GPU")
    if missing := [name for name in ("torch", "transformers") if not importlib.util.find_spec(name)]:
        raise LookupError(f"{missing[0]} is not installed")
    import torch

    if torch.cuda.is_available():
        device = str(run.device) if str(run.device).startswith("cuda") else "cuda:0"
        return device, torch.cuda.get_device_name(device)
    if torch.backends.mps.is_available():
        return "mps", "mps"
    raise LookupError("torch finds no GPU")


def transformers_speed(run: Run, device: str) -> float:
    """Its model has the same shape and type, and random weights of its own."""
    import torch
    from against_transformers import of_transformers
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device(device):
        model = AutoModelForCausalLM.from_config(
            AutoConfig.for_model(**run.config("1.7B")), dtype=torch.bfloat16
        ).eval()
    model.generation_config.update(do_sample=False, eos_token_id=None)

    def measure() -> float:
        count, elapsed_s = of_transformers(model)(some_tokens(run.size(200, 8)), run.size(64, 4))
        return count / elapsed_s

    return median_of(run, measure, 3)
