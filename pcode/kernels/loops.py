"""The inner loops that numba compiles. Each gives the very bits of the plain form that calls it.

So nothing here reorders a sum or fuses a product with one, unless the plain form does. Nor are indices checked: the
callers check shapes. Importing this module imports numba, which only compiler.py should decide to do.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, register_jitable

Array = np.ndarray
SAMPLE = 1024  # entries from which top-k guesses its threshold, in a tensor eight times as long or more
BLOCK = 4096  # columns that are mixed at once, so that their sums stay in the nearest cache


@intrinsic
def _magnitude(context: Any, value: Any) -> Any:
    """The bits of a float but for its sign. They order as magnitudes do, and have no NaN to upset a count."""
    width = value.bitwidth

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.and_(builder.bitcast(arguments[0], ir.IntType(width)), ir.IntType(width)(2 ** (width - 1) - 1))

    return types.Integer.from_bitwidth(width)(value), emit


@intrinsic
def _fused(context: Any, a: Any, b: Any, c: Any) -> Any:
    """a·b + c, rounded once."""
    return c(c, c, c), lambda context, builder, signature, arguments: builder.fma(*arguments)


@intrinsic
def _lowest_bit(context: Any, word: Any) -> Any:
    return types.int64(word), lambda context, builder, signature, arguments: builder.cttz(
        arguments[0], ir.IntType(1)(1)
    )


@register_jitable
def _count_from(keys: Array, least: Any) -> Any:
    count = np.int32(0)
    for i in range(len(keys)):
        count = np.int32(count + (keys[i] >= least))  # kept narrow, so that a vector holds twice as many
    return count


@register_jitable
def _threshold(keys: Array, k: int, guess: int) -> Any:
    """A key that k reach, or if ties forbid that, the highest that more do. Also how many reach it.

    The search widens from the guess until it has the answer between two keys, and then bisects.
    """
    low, high, reaching = 0, int(np.iinfo(keys.dtype).max), len(keys)
    trial, stride = max(guess, 1), 1 << (19 if keys.itemsize == 4 else 48)  # a sixteenth of a power of two
    while low < high and reaching > k:
        if not low < trial <= high:
            trial, stride = high - (high - low) // 2, 0
        count = _count_from(keys, keys.dtype.type(trial))
        if count >= k:
            low, reaching, trial = trial, count, trial + min(stride, high - trial)
        else:
            high, trial = trial - 1, trial - stride
        stride = min(2 * stride, 1 << 60)
    return keys.dtype.type(low), reaching


@register_jitable
def _largest(keys: Array, k: int, guess: int, places: Array) -> int:
    """Write the positions of the k largest keys to `places`, which has room for one more. Returns their threshold."""
    least, reaching = _threshold(keys, k, guess)
    found = np.uint64(0)
    if reaching == k:
        for i in range(len(keys)):
            places[found] = i
            found += np.uint64(keys[i] >= least)
        return least
    ties = k - (keys > least).sum()
    for i in range(len(keys)):
        if keys[i] > least or (keys[i] == least and ties > 0):
            ties -= keys[i] == least
            places[found] = i
            found += np.uint64(1)
    return least


@register_jitable
def _candidates(keys: Array, k: int, guess: int, flags: Array, kept: Array, places: Array) -> int:
    """Copy out the keys that a sample says could be among the k largest, with their positions. Returns how many."""
    stride = len(keys) // SAMPLE | 1
    sample = keys[::stride].copy()
    expected = k * len(sample) / len(keys)
    passing = min(len(sample), int(expected + 3 * np.sqrt(expected) + 3))
    least = max(_threshold(sample, passing, guess)[0], keys.dtype.type(1))
    for i in range(len(keys)):
        flags[i] = keys[i] >= least
    blocks = (len(keys) + 63) // 64
    flags[len(keys) : 64 * blocks] = 0
    words, found = flags.view(np.uint64), 0
    for block in range(blocks):
        bits = np.uint64(0)
        for part in range(8):  # the product gathers a word's eight flags in its top byte
            bits |= (words[8 * block + part] * np.uint64(0x0102040810204080) >> np.uint64(56)) << np.uint64(8 * part)
        while bits:
            place = np.uint64(64 * block + _lowest_bit(bits))
            kept[np.uint64(found)], places[np.uint64(found)] = keys[place], place
            found += 1
            bits &= bits - np.uint64(1)
    return found


def top_k(z: Array, minus: Array, tensors: Array, values: Array, indices: Array) -> None:
    """`tensors` has each one's size, count and last threshold. `minus` has no rows if nothing is subtracted.

    If `values` has no rows, the chosen entries are added to `minus` instead.
    """
    sizes, counts, guesses = tensors[0], tensors[1], tensors[2]
    longest, kind = sizes.max(), np.full(1, _magnitude(z.dtype.type(0))).dtype
    room = longest if longest >= 8 * SAMPLE else 0
    keys, chosen = np.empty(longest, kind), np.empty(counts.max() + 1, np.int64)
    kept, flags, places = np.empty(room, kind), np.empty((room // 64 + 1) * 64, np.uint8), np.empty(room, np.int64)
    for row in range(len(z)):
        start = done = 0
        for tensor in range(len(sizes)):
            size, k, found = sizes[tensor], counts[tensor], 0
            v = z[row, start : start + size]
            w = minus[row, start : start + size] if len(minus) else v
            if len(minus):
                for i in range(size):
                    keys[i] = _magnitude(v[i] - w[i])
            else:
                for i in range(size):
                    keys[i] = _magnitude(v[i])
            if size >= 8 * SAMPLE and 2 * k < size:
                found = _candidates(keys[:size], k, guesses[tensor], flags, kept, places)
            if found >= k > 0:
                guesses[tensor] = _largest(kept[:found], k, guesses[tensor], chosen)
                for j in range(k):
                    chosen[j] = places[np.uint64(chosen[j])]
            elif k:
                guesses[tensor] = _largest(keys[:size], k, guesses[tensor], chosen)
            if len(values):
                own_values, own_indices = values[row, done : done + k], indices[row, done : done + k]
                for j in range(k):
                    place = np.uint64(chosen[j])
                    own_values[j], own_indices[j] = v[place] - w[place] if len(minus) else v[place], place
            else:
                for j in range(k):
                    place = np.uint64(chosen[j])
                    w[place] += v[place] - w[place]
            start, done = start + size, done + k


def add_entries(target: Array, rows: Array, values: Array, indices: Array, tensors: Array, scale: float) -> None:
    """`rows` is empty if the values are for all."""
    sizes, counts, factor = tensors[0], tensors[1], target.dtype.type(scale)
    for row in range(len(values)):
        start = done = 0
        for tensor in range(len(sizes)):
            own, k = target[rows[row] if len(rows) else row, start:], counts[tensor]
            own_values, own_indices = values[row, done : done + k], indices[row, done : done + k]
            for j in range(k):
                own[np.uint64(own_indices[j])] += factor * own_values[j]
            start, done = start + sizes[tensor], done + k


def add_signs(target: Array, v: Array, start: int, sums: Array) -> None:
    for row in range(len(v)):
        own, signs, scale = target[row, start:], v[row], sums[row, 0] / v.dtype.type(v.shape[1])
        for i in range(len(signs)):
            own[i] += -scale if signs[i] < 0 else scale


def add_rounded(target: Array, v: Array, start: int, norms: Array, words: Array, levels: int, divisor: float) -> None:
    real = v.dtype.type
    for row in range(len(v)):
        own, values, draws, norm, top = target[row, start:], v[row], words[row], norms[row, 0], real(levels)
        stretch, unit = real(1) / norm * top, norm / real(divisor)
        stretch = stretch if stretch < np.inf else real(0)
        shared = real(draws[len(values)] & 255) / real(2**24) + real(0.5)
        for i in range(len(values)):
            level = np.floor(_fused(values[i], stretch, shared + real(draws[i]) * real(2**-16)))
            own[i] += min(max(level, -top), top) * unit


@register_jitable
def _weighted_sum(total: Array, z: Array, start: int, columns: Array, weights: Array) -> None:
    first = 3 if len(columns) >= 3 else 0  # terms that are taken in one pass, which are all of a ring's
    if first:
        a, b, c = z[columns[0], start:], z[columns[1], start:], z[columns[2], start:]
        p, q, r, zero = z.dtype.type(weights[0]), z.dtype.type(weights[1]), z.dtype.type(weights[2]), z.dtype.type(0)
        for i in range(len(total)):
            total[i] = zero + p * a[i] + q * b[i] + r * c[i]
    else:
        total[:] = 0
    for term in range(first, len(columns)):
        source, weight = z[columns[term], start:], z.dtype.type(weights[term])
        for i in range(len(total)):
            total[i] += weight * source[i]


def product(z: Array, starts: Array, columns: Array, weights: Array, out: Array) -> None:
    for start in range(0, z.shape[1], BLOCK):
        for row in range(len(out)):
            first, last = starts[row], starts[row + 1]
            _weighted_sum(out[row, start : start + BLOCK], z, start, columns[first:last], weights[first:last])


def add_product(x: Array, z: Array, starts: Array, columns: Array, weights: Array, scale: float) -> None:
    room, factor = np.empty(min(BLOCK, z.shape[1]), z.dtype), z.dtype.type(scale)
    for start in range(0, z.shape[1], BLOCK):
        for row in range(len(x)):
            first, last, own = starts[row], starts[row + 1], x[row, start : start + BLOCK]
            total = room[: len(own)]
            _weighted_sum(total, z, start, columns[first:last], weights[first:last])
            for i in range(len(own)):
                own[i] = _fused(factor, total[i], own[i])


def add_bias(z: Array, x: Array, start: int) -> None:
    for node in range(len(z)):
        for output in range(z.shape[1]):
            own, bias = z[node, output], x[node, start + output]
            for i in range(len(own)):
                own[i] += bias


def subtract_largest(z: Array, maxima: Array) -> None:
    for node in range(len(z)):
        largest = maxima[node]
        largest[:] = -np.inf
        for output in range(z.shape[1]):
            own = z[node, output]
            for i in range(len(own)):
                largest[i] = own[i] if own[i] > largest[i] or own[i] != own[i] else largest[i]
        for output in range(z.shape[1]):
            own = z[node, output]
            for i in range(len(own)):
                own[i] -= largest[i]


def softmax_slope(powers: Array, targets: Array, weights: Array, totals: Array) -> None:
    one, zero = powers.dtype.type(1), powers.dtype.type(0)
    for node in range(len(powers)):
        total, labels, shares = totals[node], targets[node % len(targets)], weights[node % len(weights), 0]
        total[:] = 0
        for output in range(powers.shape[1]):
            own = powers[node, output]
            for i in range(len(own)):
                total[i] += own[i]
        for output in range(powers.shape[1]):
            own = powers[node, output]
            for i in range(len(own)):
                own[i] = (own[i] / total[i] - (one if labels[i] == output else zero)) * shares[i]


def class_places(z: Array, targets: Array, places: Array, margins: Array) -> None:
    classes = z.shape[1]
    for node in range(len(z)):
        place, true, labels = places[node], margins[node], targets[node % len(targets)]
        for i in range(len(true)):
            true[i] = z[node, np.uint64(min(max(labels[i], 0), classes - 1)), i]
            place[i] = classes if true[i] == true[i] else classes + 5
        for output in range(classes):
            own = z[node, output]
            for i in range(len(own)):
                place[i] = np.int32(place[i] - ((own[i] < true[i]) | ((own[i] == true[i]) & (output >= labels[i]))))


def normalised_pixels(pixels: Array, rows: Array, scales: Array, shifts: Array, out: Array) -> None:
    for i in range(len(rows)):
        for channel in range(len(scales)):
            source, own, scale, shift = pixels[rows[i], channel], out[i, channel], scales[channel], shifts[channel]
            for j in range(len(own)):
                own[j] = np.float32(source[j]) * scale + shift


def sparse_outputs(x: Array, rows: Array, starts: Array, columns: Array, values: Array, width: int, z: Array) -> None:
    for node in range(len(z)):
        own = rows[node % len(rows)]
        for output in range(z.shape[1]):
            weights = x[node, output * width :]
            for i in range(len(own)):
                total = z.dtype.type(0)
                for entry in range(np.uint64(starts[own[i]]), np.uint64(starts[own[i] + 1])):
                    total += values[entry] * weights[np.uint64(columns[entry])]
                z[node, output, i] = total


def sparse_gradients(
    slope: Array, rows: Array, starts: Array, columns: Array, values: Array, width: int, out: Array
) -> None:
    for node in range(len(slope)):
        own = rows[node % len(rows)]
        for output in range(slope.shape[1]):
            gradient = out[node, output * width : (output + 1) * width]
            gradient[:] = 0
            for i in range(len(own)):
                for entry in range(np.uint64(starts[own[i]]), np.uint64(starts[own[i] + 1])):
                    gradient[np.uint64(columns[entry])] += values[entry] * slope[node, output, i]
