"""A register tile for Numba: ROWS x LANES float32 values held in SIMD registers.

Numba's loop vectoriser keeps accumulators in memory. This type lets a kernel keep them in
registers, as a matrix product does. It emits portable LLVM vector code and no fast-math flags,
so every operation rounds as IEEE 754 says. All arrays must be C-contiguous and two-dimensional.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic, models, overload, register_model

_FEATURES = cpu_target.target_context.codegen().magic_tuple()[2]
_AVX512 = "+avx512f" in _FEATURES
_AVX2 = "+avx2" in _FEATURES and not _AVX512
WIDTH = 16 if _AVX512 else 8  # floats in one vector
ROWS = 4
LANES = 32 if _AVX512 else 8  # three live tiles must fit the register file
BLOCK = ROWS * LANES  # a tile can also hold one run of this many values
LINE = 16  # floats in a cache line
WORD = 64  # comparisons in one word of bits

_PER_ROW = LANES // WIDTH
_I32, _I64 = ir.IntType(32), ir.IntType(64)
_FLOATS = ir.VectorType(ir.FloatType(), WIDTH)
_INTS = ir.VectorType(_I32, WIDTH)
_TILE = ir.ArrayType(_FLOATS, ROWS * _PER_ROW)
_PLACES = [(r, v * WIDTH) for r in range(ROWS) for v in range(_PER_ROW)]


class _TileType(types.Type):
    pass


_tile = _TileType("Tile")


@register_model(_TileType)
class _TileModel(models.PrimitiveModel):
    def __init__(self, manager: Any, front_type: Any) -> None:
        super().__init__(manager, front_type, _TILE)


def _split(builder: Any, tile: Any) -> list[Any]:
    return cgutils.unpack_tuple(builder, tile, len(_PLACES))


def _splat(builder: Any, scalar: Any) -> Any:
    vector = builder.insert_element(ir.VectorType(scalar.type, WIDTH)(None), scalar, _I32(0))
    return builder.shuffle_vector(vector, vector, _INTS(None))


def _call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


class _Matrix:
    """Addresses in a Numba matrix, relative to the position (row, column)."""

    def __init__(self, context: Any, builder: Any, kind: Any, array: Any, *position: Any) -> None:
        array = context.make_array(kind)(context, builder, array)
        self.builder = builder
        self.data = builder.bitcast(array.data, ir.FloatType().as_pointer())
        self.rows, self.columns = cgutils.unpack_tuple(builder, array.shape)
        self.row, self.column = position if len(position) == 2 else (*position, _I64(0))

    def scalar(self, r: int, c: int, *, clamp: bool = False) -> Any:
        b = self.builder
        row = b.add(self.row, _I64(r))
        if clamp:
            row = _call(b, "llvm.smin.i64", _I64, row, b.sub(self.rows, _I64(1)))
        return b.gep(self.data, [b.add(b.mul(row, self.columns), b.add(self.column, _I64(c)))])

    def vector(self, r: int, c: int) -> Any:
        return self.builder.bitcast(self.scalar(r, c), _FLOATS.as_pointer())

    def _inside(self, r: int, c: int) -> Any:
        b = self.builder
        room = b.sub(self.columns, b.add(self.column, _I64(c)))
        room = b.select(b.icmp_signed("<", b.add(self.row, _I64(r)), self.rows), room, _I64(0))
        return b.icmp_signed("<", _INTS(list(range(WIDTH))), _splat(b, b.trunc(room, _I32)))

    def read(self, r: int, c: int) -> Any:
        args = self.vector(r, c), _I32(4), self._inside(r, c), _FLOATS(None)
        return _call(self.builder, f"llvm.masked.load.v{WIDTH}f32.p0", _FLOATS, *args)

    def write(self, r: int, c: int, value: Any) -> None:
        args = value, self.vector(r, c), _I32(4), self._inside(r, c)
        _call(self.builder, f"llvm.masked.store.v{WIDTH}f32.p0", ir.VoidType(), *args)


def _reader(emit: Callable[[Any, _Matrix], list[Any]]) -> Callable[..., Any]:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        matrix = _Matrix(context, builder, signature.args[0], *args)
        return cgutils.pack_array(builder, emit(builder, matrix))

    return generate


def _writer(emit: Callable[[Any, _Matrix, list[Any]], None]) -> Callable[..., Any]:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        matrix = _Matrix(context, builder, signature.args[0], *args[:-1])
        emit(builder, matrix, _split(builder, args[-1]))

    return generate


def _lanewise(emit: Callable[..., Any]) -> Callable[..., Any]:
    def generate(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        operands = zip(*(_split(builder, arg) for arg in args), strict=True)
        return cgutils.pack_array(builder, [emit(builder, *vectors) for vectors in operands])

    return generate


@intrinsic
def full(_: Any, value: Any) -> Any:
    """A tile of one float32, or of the bits of one int32."""

    def generate(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        vector = builder.bitcast(_splat(builder, args[0]), _FLOATS)
        return cgutils.pack_array(builder, [vector] * len(_PLACES))

    return _tile(value if value == types.int32 else types.float32), generate


@intrinsic
def load(_: Any, a: Any, r: Any, c: Any) -> Any:
    """a[r:r + ROWS, c:c + LANES], with zeros past the edges."""
    return _tile(a, types.intp, types.intp), _reader(lambda b, m: [m.read(*p) for p in _PLACES])


@intrinsic
def store(_: Any, a: Any, r: Any, c: Any, tile: Any) -> Any:
    """a[r:r + ROWS, c:c + LANES] = tile, dropping what lies past the edges."""

    def emit(_builder: Any, matrix: _Matrix, vectors: list[Any]) -> None:
        for place, vector in zip(_PLACES, vectors, strict=True):
            matrix.write(*place, vector)

    return types.void(a, types.intp, types.intp, tile), _writer(emit)


@intrinsic
def column(_: Any, a: Any, r: Any, c: Any) -> Any:
    """a[r:r + ROWS, c] in every lane. Rows past the edge repeat the last one."""

    def emit(b: Any, m: _Matrix) -> list[Any]:
        return [_splat(b, b.load(m.scalar(r, 0, clamp=True))) for r, _ in _PLACES]

    return _tile(a, types.intp, types.intp), _reader(emit)


@intrinsic
def row(_: Any, panel: Any, r: Any) -> Any:
    """panel[r] in every row. A panel is a matrix of exactly LANES columns."""
    emit = _reader(lambda b, m: [b.load(m.vector(0, c), align=4) for _, c in _PLACES])
    return _tile(panel, types.intp), emit


@intrinsic
def get(_: Any, panel: Any, r: Any) -> Any:
    """panel[r:r + ROWS], which must exist; or row r of a matrix of BLOCK columns."""
    emit = _reader(lambda b, m: [b.load(m.vector(0, r * LANES + c), align=4) for r, c in _PLACES])
    return _tile(panel, types.intp), emit


@intrinsic
def run(_: Any, a: Any, r: Any, c: Any) -> Any:
    """a[r, c:c + BLOCK], which must exist."""
    emit = _reader(lambda b, m: [b.load(m.vector(0, c), align=4) for c in range(0, BLOCK, WIDTH)])
    return _tile(a, types.intp, types.intp), emit


@intrinsic
def at_least(_: Any, a: Any, r: Any, c: Any, cut: Any) -> Any:
    """A word whose bit n says that a[r, c + n] >= cut. The WORD values must exist."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        matrix, word = _Matrix(context, builder, signature.args[0], *args[:3]), _I64(0)
        for c in range(0, WORD, WIDTH):
            values = builder.load(matrix.vector(0, c), align=4)
            flags = builder.fcmp_ordered(">=", values, _splat(builder, args[3]))
            bits = builder.zext(builder.bitcast(flags, ir.IntType(WIDTH)), _I64)
            word = builder.or_(word, builder.shl(bits, _I64(c)))
        return word

    return types.uint64(a, types.intp, types.intp, types.float32), generate


@intrinsic
def put(_: Any, panel: Any, r: Any, tile: Any) -> Any:
    """panel[r:r + ROWS] = tile. The rows must exist."""

    def emit(b: Any, m: _Matrix, vectors: list[Any]) -> None:
        for (r, c), vector in zip(_PLACES, vectors, strict=True):
            b.store(vector, m.vector(0, r * LANES + c), align=4)

    return types.void(panel, types.intp, tile), _writer(emit)


@intrinsic
def subtract_rows(_: Any, panel: Any, r: Any, tile: Any) -> Any:
    """panel[r] -= the sum of the tile's rows."""

    def emit(b: Any, m: _Matrix, vectors: list[Any]) -> None:
        for v in range(_PER_ROW):
            total = b.load(m.vector(0, v * WIDTH), align=4)
            for vector in vectors[v::_PER_ROW]:
                total = b.fsub(total, vector)
            b.store(total, m.vector(0, v * WIDTH), align=4)

    return types.void(panel, types.intp, tile), _writer(emit)


@intrinsic
def transpose_block(_: Any, a: Any, r: Any, c: Any, out: Any, out_r: Any, out_c: Any) -> Any:
    """Copy the WIDTH x WIDTH block of `a` at (r, c), transposed, to `out` at (out_r, out_c)."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        source = _Matrix(context, builder, signature.args[0], *args[:3])
        target = _Matrix(context, builder, signature.args[3], *args[3:])
        vectors, half = [source.read(i, 0) for i in range(WIDTH)], WIDTH // 2
        zips = [_INTS([s + i // 2 + i % 2 * WIDTH for i in range(WIDTH)]) for s in (0, half)]
        for _ in range(WIDTH.bit_length() - 1):  # log2(WIDTH) perfect shuffles transpose
            pairs = zip(vectors[:half], vectors[half:], strict=True)
            vectors = [builder.shuffle_vector(*pair, order) for pair in pairs for order in zips]
        for i, vector in enumerate(vectors):
            target.write(i, 0, vector)

    return types.void(a, types.intp, types.intp, out, types.intp, types.intp), generate


def _float_call(name: str) -> Callable[..., Any]:
    return _lanewise(lambda b, *v: _call(b, f"llvm.{name}.v{WIDTH}f32", _FLOATS, *v))


def _bits_call(name: str) -> Callable[..., Any]:
    def emit(b: Any, *vectors: Any) -> Any:
        bits = [b.bitcast(vector, _INTS) for vector in vectors]
        return b.bitcast(_call(b, f"llvm.{name}.v{WIDTH}i32", _INTS, *bits), _FLOATS)

    return _lanewise(emit)


def _unary(generate: Callable[..., Any]) -> Any:
    return intrinsic(lambda _, a: (_tile(_tile), generate))


def _binary(generate: Callable[..., Any]) -> Any:
    return intrinsic(lambda _, a, b: (_tile(_tile, _tile), generate))


magnitude = _unary(_float_call("fabs"))
sqrt = _unary(_float_call("sqrt"))

# Floats that are not negative order as their bits do, with NaN above infinity. Integer
# comparisons therefore keep the NaN that the processor's float maximum would drop.
larger = _binary(_bits_call("smax"))  # right unless both are negative
smaller = _binary(_bits_call("smin"))  # right unless both are negative
most_negative = _binary(_bits_call("umax"))  # right unless neither is negative


def _fold(builder: Any, name: str, vectors: list[Any]) -> Any:
    """The integer minimum or maximum of the vectors' bits, lane by lane."""
    combine = functools.partial(_call, builder, f"llvm.{name}.v{WIDTH}i32", _INTS)
    return functools.reduce(combine, (builder.bitcast(vector, _INTS) for vector in vectors))


def _extreme(name: str) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        lanes = _fold(builder, name, _split(builder, args[0]))
        bits = _call(builder, f"llvm.vector.reduce.{name}.v{WIDTH}i32", _I32, lanes)
        return builder.bitcast(bits, ir.FloatType())

    return intrinsic(lambda _, a: (types.float32(_tile), generate))


least, greatest = _extreme("smin"), _extreme("smax")  # of a tile with no negative value


@intrinsic
def spread_maxima(_: Any, tile: Any, groups: Any) -> Any:
    """Replace each value by the largest of its group. Groups hold places that agree modulo the
    least power of two that is at least `groups`. No value may be negative."""

    def generate(_context: Any, b: Any, _signature: Any, args: Any) -> Any:
        vectors, stride = [b.bitcast(v, _INTS) for v in _split(b, args[0])], BLOCK // 2
        while stride:
            order = _INTS([lane ^ stride % WIDTH for lane in range(WIDTH)])
            others = [vectors[n ^ stride // WIDTH] for n in range(len(vectors))]
            merge = b.icmp_signed(">=", _I64(stride), args[1])
            vectors = [
                b.select(merge, _fold(b, "smax", [v, b.shuffle_vector(other, other, order)]), v)
                for v, other in zip(vectors, others, strict=True)
            ]
            stride //= 2
        return cgutils.pack_array(b, [b.bitcast(vector, _FLOATS) for vector in vectors])

    return _tile(_tile, types.intp), generate


@intrinsic
def put_sum(_: Any, a: Any, r: Any, tile: Any) -> Any:
    """a[r] = the sum of the tile's vectors, in a fixed order. `a` has WIDTH columns."""

    def emit(b: Any, m: _Matrix, vectors: list[Any]) -> None:
        while len(vectors) > 1:
            vectors = list(map(b.fadd, vectors[::2], vectors[1::2]))
        b.store(vectors[0], m.vector(0, 0), align=4)

    return types.void(a, types.intp, tile), _writer(emit)


@intrinsic
def row_sum(_: Any, a: Any, r: Any) -> Any:
    """The sum of a[r], in a fixed order. `a` has WIDTH columns."""

    def generate(context: Any, b: Any, signature: Any, args: Any) -> Any:
        vector = b.load(_Matrix(context, b, signature.args[0], *args).vector(0, 0), align=4)
        stride = WIDTH
        while stride := stride // 2:
            order = _INTS([lane ^ stride for lane in range(WIDTH)])
            vector = b.fadd(vector, b.shuffle_vector(vector, vector, order))
        return b.extract_element(vector, _I32(0))

    return types.float32(a, types.intp), generate


@intrinsic
def prefetch(_: Any, a: Any, r: Any, c: Any) -> Any:
    """Start to load a[r, c], which need not exist, into the second-level cache."""

    def generate(context: Any, b: Any, signature: Any, args: Any) -> None:
        address = _Matrix(context, b, signature.args[0], *args).scalar(0, 0)
        _call(b, "llvm.prefetch.p0", ir.VoidType(), address, _I32(0), _I32(2), _I32(1))

    return types.void(a, types.intp, types.intp), generate


@intrinsic
def multiply_add(_: Any, a: Any, b: Any, c: Any) -> Any:
    """a * b + c, fused where the processor can."""
    return _tile(a, b, c), _float_call("fmuladd")


@intrinsic
def if_less(_: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    """`then` where a < b, and `otherwise` elsewhere, NaNs included."""
    emit = _lanewise(lambda ir_, a, b, t, f: ir_.select(ir_.fcmp_ordered("<", a, b), t, f))
    return _tile(a, b, then, otherwise), emit


@intrinsic
def all_less(_: Any, a: Any, b: Any) -> Any:
    """Whether a < b in every lane. A NaN is not."""

    def generate(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        pairs = zip(*(_split(builder, arg) for arg in args), strict=True)
        less = functools.reduce(builder.and_, (builder.fcmp_ordered("<", *pair) for pair in pairs))
        return _call(builder, f"llvm.vector.reduce.and.v{WIDTH}i1", ir.IntType(1), less)

    return types.boolean(a, b), generate


@intrinsic
def barrier(_: Any, tile: Any) -> Any:
    """The same tile, behind a compiler barrier. With 16 registers, the compiler's regrouping
    of a long chain of maxima would spill."""

    def emit(builder: Any, vector: Any) -> Any:
        kind = ir.FunctionType(_FLOATS, [_FLOATS])
        return builder.asm(kind, "", "=x,0", [vector], True) if _AVX2 else vector

    return _tile(tile), _lanewise(emit)


def _define_operator(function: Callable[..., Any], instruction: str) -> None:
    apply = _binary(_lanewise(lambda builder, a, b: getattr(builder, instruction)(a, b)))

    @overload(function)
    def _(a, b):  # type: ignore[no-untyped-def]  # Numba wants both signatures alike
        return (lambda a, b: apply(a, b)) if a == b == _tile else None


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")
