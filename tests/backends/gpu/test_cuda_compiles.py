"""NVRTC compiles every kernel for every architecture, without spills and with only the arithmetic's own roundings.

All combinations would take many minutes. So each variant meets each format, and the architectures take turns such that
each meets every variant and every format.
"""

import re

import pytest

pytest.importorskip("cuda.bindings")

from specrace._native import Format
from specrace.backends.gpu import nvrtc, programs
from specrace.backends.gpu.runtime import Program
from specrace.backends.gpu.variants import VARIANTS
from specrace.errors import DeviceError

ARCHITECTURES = 75, 80, 86, 89, 90, 100, 120
FORMATS = list(Format)
MIXED = [(Format.q4_k, Format.q6_k), (Format.q8_0, Format.bf16)]
HEAD_SIZES = 64, 128, 256, 512
THREADS = 128, 256, 64
# This kernel holds a column of 128 floats, and the compiler fills the other registers with early loads. It may then
# keep a few words on the stack, which is little beside the thousand instructions of a step.
STACK_BYTES = {"advance": 32}


def in_turn(choices, turn):
    return choices[turn % len(choices)]


def faults(source, architecture, options=nvrtc.OPTIONS):
    """Return the kinds of fault in a program, each with an example. NVRTC's own cache would leave out the figures."""
    compiled = nvrtc.compile_source(source, f"sm_{architecture}", [*options, "--ptxas-options=-v", "--no-cache"])
    stacks = dict(re.findall(r"properties for (\w+)\D+(\d+) bytes stack frame", compiled.log))
    assert compiled.cubin and set(stacks) == set(re.findall(r"^KERNEL (\w+)", source, re.MULTILINE))
    too_large = {name: size for name, size in stacks.items() if int(size) > STACK_BYTES.get(name, 0)}
    found = {"stack": too_large} if too_large else {}
    for instruction in set(re.findall(r"^[\s{]*(?:@\S+\s+)?([a-z]\w*\.[\w.]+)", compiled.ptx.decode(), re.MULTILINE)):
        name, *modifiers = instruction.split(".")
        is_arithmetic = "f32" in modifiers and name not in ("ld", "st", "mov", "selp", "cvt")
        checks = {
            "approximate": "approx" in modifiers or "full" in modifiers,
            "contractible": is_arithmetic and name in ("add", "sub", "mul", "mad") and "rn" not in modifiers,
            "keeps denormals": is_arithmetic and "ftz" not in modifiers,
            "double": "f64" in modifiers,
        }
        found |= {kind: instruction for kind, is_fault in checks.items() if is_fault}
    return found


@pytest.mark.parametrize(
    "formats", [*zip(FORMATS, FORMATS, strict=True), *MIXED], ids=lambda pair: "+".join(f.name for f in pair)
)
@pytest.mark.parametrize("variant", VARIANTS)
def test_products(variant, formats):
    architecture = in_turn(ARCHITECTURES, list(VARIANTS).index(variant) + FORMATS.index(formats[1]))
    assert faults(programs.products(variant, *formats).source(), architecture) == {}, architecture


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("variant", [name for name in VARIANTS if VARIANTS[name].uses_tensor_cores])
def test_the_products_that_need_the_most_registers(variant, architecture):
    assert faults(programs.products(variant, Format.q2_k, Format.q3_k).source(), architecture) == {}


@pytest.mark.parametrize("turn", range(2 * len(HEAD_SIZES)))
def test_attention(turn):
    """Each size comes with four heads in fp16, as most models have it, and with fewer heads in floats."""
    is_usual = turn < len(HEAD_SIZES)
    shape = in_turn(THREADS, turn), in_turn(HEAD_SIZES, turn), 4 if is_usual else in_turn((1, 2, 3), turn)
    assert faults(programs.attention(*shape, caches_floats=not is_usual).source(), in_turn(ARCHITECTURES, turn)) == {}


@pytest.mark.parametrize("turn", range(len(FORMATS)))
def test_looking_up(turn):
    assert faults(programs.look_up(in_turn(THREADS, turn), FORMATS[turn]).source(), in_turn(ARCHITECTURES, turn)) == {}


@pytest.mark.parametrize(("turn", "architecture"), list(enumerate(ARCHITECTURES)))
def test_the_other_kernels(turn, architecture):
    threads = in_turn(THREADS, turn)
    mixers = programs.delta_rule(128), programs.short_convolution(threads)
    for program in programs.rows(threads), programs.experts(threads), *mixers:
        assert faults(program.source(), architecture) == {}, program.file


@pytest.mark.parametrize(
    ("option", "fault"),
    [
        ("--fmad=true", "contractible"),
        ("--ftz=false", "keeps denormals"),
        ("--prec-div=false", "approximate"),
        ("--prec-sqrt=false", "approximate"),
    ],
)
def test_the_lack_of_each_option_is_found(option, fault):
    options = [option if own.partition("=")[0] in option else own for own in nvrtc.OPTIONS]
    assert list(faults(programs.rows(64).source(), 90, options)) == [fault]


@pytest.mark.parametrize(
    ("body", "fault"),
    [("*x = __expf(*x);", "approximate"), ("*x *= 0.1;", "double")],
)
def test_a_planted_fault_is_found(body, fault):
    assert fault in faults(f"{programs.experts(64).source()}KERNEL planted(float* x) {{ {body} }}", 90)


def test_a_state_that_is_too_large_for_the_registers_is_found():
    assert list(faults(programs.delta_rule(256).source(), 90)) == ["stack"]


def test_a_device_that_nvrtc_does_not_know_gets_ptx_for_an_earlier_one():
    assert [nvrtc.target_for(number) for number in (75, 90, 99)] == ["sm_75", "sm_90", "compute_90"]
    assert nvrtc.image_of(programs.experts(64), "sm_90").startswith(b"\x7fELF")
    ptx = nvrtc.image_of(programs.experts(64), "compute_90")
    assert b".target sm_90" in ptx and ptx.endswith(b"\0")


def test_a_failure_to_compile_quotes_the_first_error():
    with pytest.raises(DeviceError, match=r"for sm_90 \(look_up.cl\(\d+\): error: .*FORMAT"):
        nvrtc.image_of(Program("look_up.cl", 64), "sm_90")


@pytest.fixture
def compilations(monkeypatch, tmp_path):
    """The cache is empty, and each compilation is listed and gives other bytes."""
    calls = []

    def compile_source(source, target):
        calls.append(target)
        return nvrtc.Compiled(b"image %d" % len(calls), b"", "")

    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path / "assets"))
    monkeypatch.setattr(nvrtc, "compile_source", compile_source)
    return calls


def test_the_cache_tells_sources_targets_options_and_compilers_apart(compilations, monkeypatch):
    def images():
        cases = (64, "sm_90"), (32, "sm_90"), (64, "sm_80")
        return [nvrtc.image_of(programs.rows(threads), target) for threads, target in cases]

    assert images() == images() == [b"image 1", b"image 2", b"image 3"]
    monkeypatch.setattr(nvrtc, "OPTIONS", nvrtc.OPTIONS[1:])
    assert images()[0] == b"image 4"
    monkeypatch.setattr(nvrtc, "version", lambda: (99, 0))
    assert images()[0] == b"image 7"


@pytest.mark.parametrize("damage", [lambda _: b"", lambda whole: whole[:-1], lambda whole: whole[:-1] + b"9"])
def test_a_damaged_copy_is_replaced(compilations, tmp_path, damage):
    nvrtc.image_of(programs.rows(64), "sm_90")
    [file] = [path for path in tmp_path.rglob("*") if path.is_file()]
    file.write_bytes(damage(file.read_bytes()))
    assert [nvrtc.image_of(programs.rows(64), "sm_90") for _ in range(2)] == [b"image 2"] * 2


def test_a_cache_that_cannot_be_written_costs_only_time(compilations, tmp_path):
    (tmp_path / "assets").write_text("This is not a folder.")
    assert [nvrtc.image_of(programs.rows(64), "sm_90") for _ in range(2)] == [b"image 1", b"image 2"]
