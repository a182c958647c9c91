"""The loops of compression and mixing. Each gives the very bits of the plain form that calls it.

So nothing here reorders a sum or fuses a product with one, unless the plain form does.
"""

from typing import Any

import numpy as np

from pcode.kernels.native.simd import (
    as_integers,
    bits,
    count_bits,
    first_lanes,
    fma,
    helper,
    inline,
    is_single,
    lanes,
    largest,
    load,
    load_first,
    lowest_bit,
    magnitude_bits,
    pointer,
    splat,
    store,
    store_first,
    where,
)

Array = np.ndarray
Pointer = Any
BLOCK = 4096  # The columns that are mixed at once, so that they stay in the cache from one row to the next.
LONG = 2048  # From so many keys on, a search for the threshold sets aside those that are still in question.


@inline
def _count_from(keys: Pointer, size: int, least: int) -> int:
    count = 0
    for i in range(0, size, lanes(keys)):
        count += count_bits(bits(load(keys + i) >= least))
    return count


@helper
def _set_aside(kept: Pointer, keys: Pointer, size: int, low: int, high: int) -> None:
    found = 0
    for i in range(0, size, lanes(keys)):
        v = load(keys + i)
        within = bits((v >= low) & (v <= high))
        while within:
            kept[found] = keys[i + lowest_bit(within)]
            found, within = found + 1, within & (within - 1)
    store(kept + found, splat(kept, -1))


@helper
def _threshold(keys: Pointer, size: int, k: int, guess: int, top: int, spare: Pointer) -> Any:
    """Return a key that k reach and −1, or else the highest key that more reach and how many of its ties are kept.

    The search widens from the guess until it has the answer between two keys, and then interpolates.
    """
    low, high, reaching, above, skipped = 0, top, size, 0, 0
    trial, stride, turns = max(guess, 1), 1 << (20 if is_single(keys) else 49), 0
    while low < high and reaching > k:
        trial = min(max(trial, low + 1), high)
        count = skipped + _count_from(keys, size, trial)
        is_low = count >= k
        low, reaching = (trial, count) if is_low else (low, reaching)
        high, above = (high, above) if is_low else (trial - 1, count)
        turns += 1
        if low == 0 or (above == 0 and turns < 3):
            trial, stride = trial + (min(stride, high - trial) if is_low else -stride), min(2 * stride, 1 << 61)
        elif turns > 8 and turns & 1:
            trial = high - (high - low) // 2
        else:
            trial = low + int((high - low) * ((reaching - k + 0.25) / (reaching - above + 0.5)))
        if size >= LONG and 64 * (reaching - above) < size and reaching > k:
            _set_aside(spare, keys, size, low, high)
            keys, size, skipped = spare, reaching - above, above
    return low, k - above if reaching > k else -1


def top_k(z: Array, minus: Array, tensors: Array, values: Array, indices: Array, guesses: Array, room: Array) -> None:
    """`tensors` has each one's size and count, and `guesses` each row's last thresholds.

    `minus` has no rows if nothing is subtracted. If `values` has no rows, the chosen entries are added to `minus`.
    """
    keys, step = as_integers(pointer(room)), lanes(pointer(z))
    spare, subtracts, adds = keys + (tensors[0].max() + step), len(minus) > 0, len(values) == 0
    for row in range(len(z)):
        v, w = pointer(z) + row * z.shape[1], pointer(minus) + row * z.shape[1]
        kept, places = pointer(values) + row * values.shape[1], pointer(indices) + row * values.shape[1]
        for tensor in range(tensors.shape[1]):
            size, k, top = tensors[0, tensor], tensors[1, tensor], splat(keys, 0)
            for i in range(0, size, step):
                own = load_first(v + i, size - i)
                key = magnitude_bits(own - load_first(w + i, size - i) if subtracts else own)
                top = where(key > top, key, top)
                store(keys + i, where(first_lanes(key, size - i), key, -1))
            highest = np.int64(largest(top))
            guess = highest if k == 1 else guesses[row, tensor]
            least, ties = _threshold(keys, size, k, guess, highest, spare)
            guesses[row, tensor], found = least, 0
            if adds and ties < 0:
                for i in range(0, size, step):
                    old = load_first(w + i, size - i)
                    new = where(load(keys + i) >= least, old + (load_first(v + i, size - i) - old), old)
                    store_first(w + i, new, size - i)
            else:
                for start in range(0, size, 64):
                    chosen = 0
                    for i in range(start, min(start + 64, size), step):
                        chosen |= bits(load(keys + i) >= least) << (i - start)
                    while chosen:
                        place, chosen = start + lowest_bit(chosen), chosen & (chosen - 1)
                        if ties >= 0 and keys[place] == least:
                            if ties == 0:
                                continue
                            ties -= 1
                        if adds:
                            w[place] += v[place] - w[place]
                        else:
                            kept[found], places[found] = v[place] - w[place] if subtracts else v[place], place
                            found += 1
            v, w, kept, places = v + size, w + size, kept + k, places + k


def add_entries(target: Array, rows: Array, values: Array, indices: Array, tensors: Array, scales: Array) -> None:
    """`rows` is empty if the values are for all. Each of the `scales` serves an equal share of the values' rows."""
    value, place, rows_each = pointer(values), pointer(indices), len(values) // len(scales)
    for row in range(len(values)):
        own = pointer(target) + (rows[row] if len(rows) else row) * target.shape[1]
        factor = target.dtype.type(scales[row // rows_each])
        for tensor in range(tensors.shape[1]):
            k = tensors[1, tensor]
            for j in range(k):
                own[place[j]] += factor * value[j]
            own, value, place = own + tensors[0, tensor], value + k, place + k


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
            level = np.floor(fma(values[i], stretch, shared + real(draws[i]) * real(2**-16)))
            own[i] += min(max(level, -top), top) * unit


@inline
def _put(place: Pointer, total: Any, factor: Any, adds: bool, count: int) -> None:
    store_first(place, fma(factor, total, load_first(place, count)) if adds else total, count)


def product(out: Array, z: Array, starts: Array, columns: Array, weights: Array, scales: Array) -> None:
    """Compute MZ. Given `scales`, each of which serves an equal share of the rows, add that multiple of it instead."""
    width, step, adds = z.shape[1], lanes(pointer(z)), len(scales) > 0
    zero, rows_each = splat(pointer(z), 0), len(out) // max(1, len(scales))
    for start in range(0, width, BLOCK):
        stop = min(start + BLOCK, width)
        for row in range(len(out)):
            first, own = starts[row], pointer(out) + row * width
            terms, places, shares = starts[row + 1] - first, pointer(columns) + first, pointer(weights) + first
            factor, done = splat(zero, scales[row // rows_each] if adds else 0), start
            while done + 4 * step <= stop:
                a = b = c = d = zero
                for term in range(terms):
                    source, weight = pointer(z) + (places[term] * width + done), splat(zero, shares[term])
                    a, b = a + weight * load(source), b + weight * load(source + step)
                    c, d = c + weight * load(source + 2 * step), d + weight * load(source + 3 * step)
                for total in (a, b, c, d):
                    _put(own + done, total, factor, adds, step)
                    done += step
            for i in range(done, stop, step):
                total = zero
                for term in range(terms):
                    total = total + load_first(pointer(z) + (places[term] * width + i), stop - i) * shares[term]
                _put(own + i, total, factor, adds, stop - i)


def normalised_pixels(pixels: Array, rows: Array, scales: Array, shifts: Array, out: Array) -> None:
    for i in range(len(rows)):
        for channel in range(len(scales)):
            source, own, scale, shift = pixels[rows[i], channel], out[i, channel], scales[channel], shifts[channel]
            for j in range(len(own)):
                own[j] = np.float32(source[j]) * scale + shift


def small_products(out: Array, a: Array, b: Array) -> None:
    sums = np.empty(out.shape[2], np.float64)
    for node in range(out.shape[0]):
        for i in range(out.shape[1]):
            sums[:] = 0
            for k in range(a.shape[2]):
                factor, row = a[node, i, k], b[node, k]
                for j in range(len(sums)):
                    sums[j] += factor * row[j]
            for j in range(len(sums)):
                out[node, i, j] = sums[j]
