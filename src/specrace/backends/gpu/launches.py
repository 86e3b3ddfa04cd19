"""The launches that all blocks are made of: norms, products and sums. The kernels' files describe their arguments.

A list of launches serves any number of rows up to its own, since the kernels read the true number from the batch.
"""

import enum
import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from specrace._native import Format
from specrace.backends.gpu import programs
from specrace.backends.gpu.programs import is_quantized, padded
from specrace.backends.gpu.recording import Gpu, Growable, HostStep
from specrace.backends.gpu.runtime import Argument, Buffer, Launch, Program
from specrace.backends.gpu.variants import VARIANTS
from specrace.backends.gpu.weights import DeviceMatrix, Norm
from specrace.models.spec import Activation

NO_NORM = Norm(None, 0.0)
_QUANTIZED_BLOCK_BYTES = 48


class Ending(enum.IntEnum):
    """What becomes of a result. Joining rows has the first three."""

    STORE, ADD, ADD_TO_ZERO, LOGITS, GATED = range(5)


class Rows(NamedTuple):
    """Rows of `size` floats, each padded to whole blocks. If they are `empty`, the next sum starts from zero."""

    memory: Growable
    size: int
    is_empty: bool = False

    @property
    def stride(self) -> int:
        return padded(self.size)

    @property
    def ending(self) -> Ending:
        return Ending.ADD_TO_ZERO if self.is_empty else Ending.ADD


class Inputs(NamedTuple):
    """Rows in the forms that some matrices take."""

    floats: Growable | None
    quants: Growable | None


class Routing(NamedTuple):
    """A table of tiles that each have one expert, as `group_by_expert` writes it for this variant."""

    variant: str
    tiles: Growable
    num_tiles: int
    num_choices: int
    choices_per_row: int


class Workspace(dict[Hashable, Growable]):
    """Buffers by name, which all the recordings of one owner share."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu

    def __missing__(self, name: Hashable) -> Growable:
        return self.setdefault(name, Growable(self.gpu.runtime))


def bucket(count: int) -> int:
    """Round up to a power of two, so that a few recordings serve all calls. Zero stays zero."""
    return count and 1 << (count - 1).bit_length()


class Launches:
    """Collects the launches for up to `num_rows` rows. Reusing a buffer's name gives up what it held."""

    def __init__(self, workspace: Workspace, num_rows: int, *, is_for_logits: bool = False) -> None:
        self.workspace, self.num_rows, self._is_for_logits = workspace, num_rows, is_for_logits
        self.tuning, self.threads = workspace.gpu.tuning, workspace.gpu.tuning.threads
        self.steps: list[Launch | HostStep] = []

    def add(self, program: Program, kernel: str, groups: Sequence[int], *arguments: Argument) -> None:
        x, y, z, *_ = *groups, 1, 1
        self.steps.append(Launch(program, kernel, (x, y, z), (self.workspace["batch"], *arguments)))

    def words(self, name: Hashable, count: int) -> Growable:
        return self.workspace[name].reserve(4 * max(count, 1))

    def rows(self, name: Hashable, size: int, count: int = 0) -> Rows:
        return Rows(self.words(name, (count or self.num_rows) * padded(size)), size)

    def inputs(self, name: str, size: int, matrices: Sequence[DeviceMatrix], count: int = 0) -> Inputs:
        kinds = {is_quantized(matrix.format) for matrix in matrices}
        num_bytes = (count or self.num_rows) * padded(size) // 32 * _QUANTIZED_BLOCK_BYTES
        return Inputs(
            self.rows((name, "floats"), size, count).memory if False in kinds else None,
            self.workspace[name, "quants"].reserve(num_bytes) if True in kinds else None,
        )

    def prepare(self, rows: Rows, norm: Norm, matrices: Sequence[DeviceMatrix]) -> Inputs:
        inputs = self.inputs("inputs", rows.size, matrices)
        source = rows.memory, rows.stride, rows.size, *norm, self._is_for_logits
        self.add(programs.rows(self.threads), "prepare_inputs", [self.num_rows], *source, *inputs)
        return inputs

    def project(self, name: str, matrices: Sequence[DeviceMatrix], inputs: Inputs) -> Rows:
        """Return the products side by side, each padded to whole blocks."""
        results, first_output = self.rows(name, 32 * sum(matrix.num_panels for matrix in matrices)), 0
        for index in range(0, len(matrices), 2):
            pair = matrices[index : index + 2]
            self._multiply(pair, inputs, Ending.STORE, Inputs(results.memory, None), results.stride, first_output)
            first_output += 32 * sum(matrix.num_panels for matrix in pair)
        return results

    def add_product(self, matrix: DeviceMatrix, inputs: Inputs, total: Rows) -> None:
        self._multiply([matrix], inputs, total.ending, Inputs(total.memory, None), total.stride)

    def logits(self, matrix: DeviceMatrix, inputs: Inputs, scale: float, cap: float, *, has_panels: bool) -> None:
        """Write to the buffer "logits". With `has_panels`, the buffer "panels" says which to compute."""
        results = self.rows("logits", 32 * matrix.num_panels)
        panels = self.words("panels", 1 + matrix.num_panels) if has_panels else None
        outputs, scales = Inputs(results.memory, None), (float(scale), float(cap))
        self._multiply([matrix], inputs, Ending.LOGITS, outputs, results.stride, scales=scales, panels=panels)

    def gate(
        self, network: Sequence[DeviceMatrix], inputs: Inputs, activation: Activation, routing: Routing | None = None
    ) -> Inputs:
        """Take a network's gate, up and down, and return the inputs of down."""
        gate, up, down = network
        gated = self.inputs("gated", 32 * gate.num_panels, [down], routing.num_choices if routing else 0)
        self._multiply([gate, up], inputs, Ending.GATED, gated, activation=activation, routing=routing)
        return gated

    def store_product(
        self, matrix: DeviceMatrix, inputs: Inputs, results: Rows, routing: Routing | None = None
    ) -> None:
        self._multiply([matrix], inputs, Ending.STORE, Inputs(results.memory, None), results.stride, routing=routing)

    def join(self, total: Rows, block: Callable[[Rows], None], after: Norm, scale: float, name: str = "block") -> None:
        """Add scale * after(x) to `total`, where `block` adds x to the rows that it is given."""
        if after.weights is None and scale == 1:
            block(total)
            return
        block(own := self.rows(name, total.size)._replace(is_empty=True))
        self._join(own, after, scale, total.ending, total.memory, total.stride, 0)

    def copy(self, source: Rows, norm: Norm, scale: float, target: Buffer, stride: int, first_column: int = 0) -> None:
        self._join(source, norm, scale, Ending.STORE, target, stride, first_column)

    def gate_rows(
        self,
        gates: Rows,
        first_gate: int,
        ups: Rows,
        first_up: int,
        shape: tuple[int, int],
        norm: Norm,
        how: Activation,
    ) -> Rows:
        """Return activate(gates, norm(ups)). `shape` has the number of parts that each get the norm, and their size."""
        results = self.rows("gated rows", math.prod(shape))
        sources = gates.memory, gates.stride, first_gate, ups.memory, ups.stride, first_up, shape[1]
        arguments = *sources, *norm, tuple(map(float, how)), results.memory, results.stride
        self.add(programs.rows(self.threads), "gate_rows", [self.num_rows, shape[0]], *arguments)
        return results

    def variant(self, format: Format, num_rows: int) -> str:
        return self.tuning.variant(num_rows, is_quantized=is_quantized(format))

    def _join(self, source: Rows, norm: Norm, scale: float, mode: Ending, *target: Argument) -> None:
        arguments = source.memory, source.size, *norm, float(scale), mode, *target
        self.add(programs.rows(self.threads), "join_rows", [self.num_rows], *arguments)

    def _multiply(
        self,
        matrices: Sequence[DeviceMatrix],
        inputs: Inputs,
        ending: Ending,
        results: Inputs,
        stride: int = 0,
        first_output: int = 0,
        *,
        scales: tuple[float, float] = (1.0, 0.0),
        activation: Activation = Activation(),  # noqa: B008
        routing: Routing | None = None,
        panels: Growable | None = None,
    ) -> None:
        first, second = matrices[0], matrices[-1]
        variant = routing.variant if routing else self.variant(first.format, self.num_rows)
        num_tiles = routing.num_tiles if routing else math.ceil(self.num_rows / VARIANTS[variant].tile_rows)
        num_panels = first.num_panels if ending == Ending.GATED else sum(matrix.num_panels for matrix in matrices)
        sizes = first.num_blocks, first.num_panels, self._is_for_logits, routing.choices_per_row if routing else 1
        product = *sizes, ending, stride, first_output, *scales, *map(float, activation)
        weights = first.weights, first.bias, second.weights, second.bias
        arguments = product, *weights, *inputs, routing and routing.tiles, panels, *results
        self.add(
            programs.products(variant, first.format, second.format), "multiply", [num_tiles, num_panels], *arguments
        )
