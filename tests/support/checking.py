"""Helpers for tests of the check at load: a cache of verdicts of their own, and devices that only seem to exist."""

from contextlib import contextmanager
from types import SimpleNamespace

from specrace.backends.gpu import devices, verdicts
from specrace.backends.gpu.child import Child
from specrace.backends.gpu.runtime import DeviceInfo
from specrace.backends.gpu.tuning import ROWS, Speed
from specrace.backends.gpu.variants import VARIANTS


def as_a_new_process():
    verdicts._KNOWN.clear()
    devices._listing.cache_clear()
    devices._warn_once.cache_clear()


def keep_variants(monkeypatch, *names):
    monkeypatch.setattr(verdicts, "VARIANTS", {name: VARIANTS[name] for name in names})


@contextmanager
def own_verdicts(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path / "assets"))
    as_a_new_process()
    yield tmp_path / "assets"
    as_a_new_process()


def gpu_named(name, **changes):
    return DeviceInfo(name, "Card", "driver 1", True, 2**34, 2**34, 1024)._replace(**changes)


class Machine:
    """Answers in place of every child. `fault` gets each call, and may return an error for it to raise."""

    def __init__(self):
        self.devices, self.calls, self.opened = [gpu_named("cuda:0"), gpu_named("opencl:0")], [], []
        self.fault, self.cpu = lambda *call: None, Speed(1e9, 1e9)

    def call(self, function, *arguments, **_):
        self.calls.append((function.__name__, *arguments))
        if error := self.fault(function.__name__, *arguments):
            raise error
        if function.__name__ == "list_devices":
            return [device for device in self.devices if device.name.startswith(arguments[0])]
        if function.__name__ == "time_variant":
            start, slope = {"relay 1x8": (1, 1), "relay 4x8": (3, 0.5), "tile 32": (8, 0.1)}.get(arguments[1], (9, 9))
            return [1e-6 * (start + slope * rows) for rows in ROWS]
        return self.cpu if function.__name__ == "time_cpu" else None

    def open_runtime(self, name):
        self.opened.append(name)
        [info] = [device for device in self.devices if device.name == name]
        return SimpleNamespace(info=info, free_bytes=lambda: info.total_bytes)

    def checked(self):
        """Return the devices that have been checked since the last time."""
        names = {call[1] for call in self.calls if call[0] in ("time_variant", "check_model")}
        self.calls.clear()
        return sorted(names)


def pretend_machine(monkeypatch):
    machine = Machine()
    monkeypatch.setattr(Child, "call", machine.call)
    monkeypatch.setattr(devices, "open_runtime", machine.open_runtime)
    monkeypatch.setattr(devices, "is_installed", lambda kind: True)
    monkeypatch.setattr("specrace.backends.gpu.may_have_gpu", lambda: True)
    for module in "", ".devices", ".report":
        monkeypatch.setattr(f"specrace.backends.gpu{module}.has_extra", lambda: True)
    return machine
