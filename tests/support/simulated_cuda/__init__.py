"""A simulated CUDA driver, which NVIDIA's real bindings load. cuda:0 is an sm_90, cuda:1 an sm_75 and cuda:2 an sm_52.

g++ takes the place of NVRTC, and compiles the kernels' CUDA dialect for the processor. So this checks our calls, our
arguments and the tensor cores' fragments, but neither NVIDIA's compiler nor its hardware.
"""

import ctypes
import functools
import hashlib
import multiprocessing
import platform
import re
import runpy
import shutil
import subprocess
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest

HERE = Path(__file__).parent
COMPILE = ["g++", "-std=c++20", "-shared", "-fPIC", "-U_FORTIFY_SOURCE", "-fno-strict-aliasing", "-ffp-contract=off"]
TRAP_MISALIGNMENT = ["-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]  # A GPU faults on such an access.


def simulated(test):
    """Run a test in a process of its own, since a process keeps the first libcuda that it loads."""

    @functools.wraps(test)
    def run(**arguments):
        pytest.importorskip("cuda.bindings")
        if (platform.system(), platform.machine()) != ("Linux", "x86_64") or not shutil.which("g++"):
            pytest.skip("the simulation needs g++ on Linux for x86")
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
            child.submit(_run, Path(_built().name), test.__code__.co_filename, test.__name__, arguments).result()

    return run


def variable(name):
    """Return one of the numbers at the top of driver.cpp, whose `value` can be read and set."""
    return ctypes.c_long.in_dll(ctypes.CDLL("libcuda.so.1"), name)


@functools.cache
def _built():
    folder = tempfile.TemporaryDirectory()
    library = ["-O2", "-Wl,-soname,libcuda.so.1", "-o", f"{folder.name}/libcuda.so.1"]
    subprocess.run([*COMPILE, HERE / "driver.cpp", *library], check=True)
    return folder


def _run(folder, file, name, arguments):
    from huggingface_hub import constants

    from specrace.backends.gpu import nvrtc

    ctypes.CDLL(folder / "libcuda.so.1", ctypes.RTLD_GLOBAL)
    constants.HF_ASSETS_CACHE = str(folder)
    nvrtc.compile_source = lambda source, target: nvrtc.Compiled(_compiled(folder, source, target), b"", "")
    runpy.run_path(file)[name].__wrapped__(**arguments)


def _compiled(folder, source, target):
    """The image that the driver gets is the path of a shared library."""
    kernels = re.findall(r"^KERNEL (\w+)", source, re.MULTILINE)
    source = re.sub(r'asm\("(\S+) (.*?);"(.*?)\);', _as_call, source, flags=re.DOTALL)
    source += "".join(f'Kernel about_{name} = describe<{name}>("{name}", {name});\n' for name in kernels)
    path = folder / f"{hashlib.sha256((target + source).encode()).hexdigest()}.so"
    options = [f"-D__CUDA_ARCH__={target.partition('_')[2]}0", "-include", HERE / "device.h", *TRAP_MISALIGNMENT]
    options.append("-Wl,-Bsymbolic-functions")  # The C library also has a function called `advance`.
    subprocess.run([*COMPILE, *options, "-Og", "-xc++", "-", "-o", path], input=source, text=True, check=True)
    return bytes(path) + b"\0"


def _as_call(statement):
    """Fill in the instruction's own text, so that a mistake in its numbered operands shows."""
    instruction, operands, constraints = statement.groups()
    values = re.findall(r'"[=+]?\w"\((.*?)\)(?=\s*(?:,|:|$))', constraints)
    results, inputs = re.fullmatch(r"(\{.*?\}|%\d+), (.*)", operands).groups()
    arguments = re.sub(r"%(\d+)", lambda number: values[int(number[1])], f"{results.replace('%', '&%')}, {inputs}")
    return f"{instruction.replace('.', '_')}({arguments});"
