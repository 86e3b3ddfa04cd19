"""`specrace devices`, and `--device` from end to end."""

import json

import pytest
from support import gpu
from support.checking import as_a_new_process, gpu_named, keep_variants, own_verdicts, pretend_machine

from specrace.entrypoints.cli.app import run
from specrace.errors import DeviceError


@pytest.fixture(autouse=True)
def assets(tmp_path, monkeypatch):
    with own_verdicts(tmp_path, monkeypatch) as folder:
        yield folder


@pytest.fixture
def report(capsys):
    def report(*flags):
        as_a_new_process()
        assert run(["devices", *flags]) == 0
        return capsys.readouterr().out

    return report


def test_the_report_has_each_device_with_its_verdict(monkeypatch, report):
    def fault(function, *call):
        is_broken = function == "time_variant" and (call[0] == "cuda:1" or call[1::2] == ("tile 32", "floats"))
        return DeviceError("it crashed") if is_broken or call == ("opencl",) else None

    machine = pretend_machine(monkeypatch)
    machine.devices.append(gpu_named("cuda:1", label="Odd\x1b"))
    machine.fault = fault
    release, cpu, first, second, opencl = report().split("\n\n")
    assert release.startswith("specrace ") and "(arithmetic " in release
    assert cpu.startswith("cpu: ") and "GB/s" in cpu
    assert first.splitlines() == [
        "cuda:0: Card",
        "  memory     17.2 GB",
        "  driver     driver 1",
        "  verdict    gives the CPU's bits; faster than the CPU",
        "  speed      4,849.7 GB/s of weights for one row, 127,826.4 G multiply-adds/s for many",
        "  quantised  relay 1x8 up to row 4, then relay 4x8 up to row 8, then tile 32",
        "  floats     relay 1x8 up to row 4, then relay 4x8",
        "  others     work-groups of 256, attention by segments",
        "  dropped    tile 32 (floats): it crashed",
    ]
    assert "\x1b" not in second and second.endswith("verdict    failed: it crashed")
    assert opencl == "opencl: the opencl driver cannot list its devices: it crashed\n"

    machine.fault = lambda *_: None
    assert "failed: it crashed" in report()
    assert "crashed" not in report("--recheck") + report()


def test_a_gpu_gives_the_text_of_the_cpu(cli, draft, monkeypatch):
    gpu.require_device()
    keep_variants(monkeypatch, "plain")
    request, kind = ["hello", "--seed", "1", "--max-tokens", "24", "--ignore-eos"], gpu.DEVICE.partition(":")[0]
    expected = cli("generate", *request, "--device", "cpu")
    found = cli("generate", *request, "--device", kind, "--draft", draft, "--draft-weights", "stored")
    assert (found.status, found.out) == (0, expected.out) and len(found.out) > 9
    assert found.err.count("Checking") == 1 and found.err.count(f"2 layers on {kind}:0") == 2

    again = cli("generate", *request, "--device", kind, "--draft", "self", "--draft-device", "cpu")
    assert again.out == expected.out and "Checking" not in again.err and again.err.count("2 layers on") == 1
    missing = cli("generate", "hello", "--draft", draft, "--draft-device", f"{kind}:99")
    assert missing.status == 1 and f"--draft-device is '{kind}:99'; it must be one that exists" in missing.err


def test_a_benchmark_names_the_gpu_that_it_ran_on(cli):
    info = gpu.require_device().info
    with gpu.trusting():
        done = cli("bench", "--device", gpu.DEVICE, "--draft", "lookup", "--limit", "1", "--max-tokens", "4", "--json")
    (report,) = json.loads(done.out)["methods"].values()
    assert report["machine"]["processor"].endswith(f" and {info.name} ({info.label})")
