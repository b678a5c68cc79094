"""Kernels for pictures of handwriting: following printed lines, cutting ink, drawing glyphs."""

import math

from inknet._utils.typing import Array, FloatArray, IntArray
from inknet.kernels.jit.runtime import kernel
from inknet.kernels.jit.simd import inline

_TRACK_MEMORY = 0.985  # forgetting lets a track follow the bend of a photographed page
_SIDESTEP = 0.05  # what a cut pays to move one pixel sideways; crossing ink costs up to 1


@inline
def _run_at(mask: Array, row: int, column: int, limit: int) -> tuple[int, int]:
    """The ends of the run of ink at or beside a place, or (0, 0)."""
    width = mask.shape[1]
    for attempt in range(3):
        x = column + (attempt + 1) % 3 - 1
        if 0 <= x < width and mask[row, x]:
            start, stop = x, x + 1
            while start > 0 and mask[row, start - 1] and x - start < limit:
                start -= 1
            while stop < width and mask[row, stop] and stop - x < limit:
                stop += 1
            return start, stop
    return 0, 0


@inline
def _follow(
    mask: Array, darkness: Array, owner: Array, top: int, start: int, stop: int, mark: int,
    track: FloatArray,
) -> int:  # fmt: skip
    """Follow a straight line down from a run, mark its own runs, and return their number."""
    first = place = last_place = (start + stop - 1) / 2
    thickness, dark, slope = float(stop - start), 0.0, 0.0
    weight = sum_t = sum_x = sum_tt = sum_tx = 0.0
    all_t = all_x = all_tt = all_tx = all_xx = 0.0  # the same sums, never forgotten
    hits, misses, gaps, last = 0, 0, 0, top
    for row in range(top, mask.shape[0]):
        start, stop = _run_at(mask, row, int(place + 0.5), int(2 * thickness) + 4)
        centre = (start + stop - 1) / 2
        crossed = stop - start > 1.3 * thickness + 1.2
        if stop > start and not crossed and abs(centre - place) <= 0.9 + 0.12 * thickness:
            hits += 1
            thickness += (stop - start - thickness) / min(hits, 30)
            dark += darkness[row, int(centre + 0.5)]
            t = float(row - top)
            weight = weight * _TRACK_MEMORY + 1
            sum_t = sum_t * _TRACK_MEMORY + t
            sum_x = sum_x * _TRACK_MEMORY + centre
            sum_tt = sum_tt * _TRACK_MEMORY + t * t
            sum_tx = sum_tx * _TRACK_MEMORY + t * centre
            all_t, all_x, all_tt = all_t + t, all_x + centre, all_tt + t * t
            all_tx, all_xx = all_tx + t * centre, all_xx + centre * centre
            slope = (sum_tx - sum_t * sum_x / weight) / (sum_tt - sum_t * sum_t / weight + 10)
            place = (sum_x - slope * sum_t) / weight + slope * t
            gaps, misses, last, last_place = gaps + misses, 0, row, centre
            for x in range(start, stop):
                if owner[row, x] <= 0:
                    owner[row, x] = mark
        elif not crossed:
            misses += 1
        if misses > 4 + min(hits // 4, 24) or row - last > 16 + 2 * hits or abs(slope) > 0.45:
            break
        place += slope
    track[0], track[1], track[2], track[3] = top, last, first, last_place
    track[4], track[5], track[6] = thickness, dark / max(hits, 1), gaps
    n = max(hits, 1)
    trend = all_tx - all_t * all_x / n
    scatter = all_xx - all_x * all_x / n - trend * trend / (all_tt - all_t * all_t / n + 1e-9)
    track[7] = math.sqrt(max(scatter, 0.0) / n)
    return hits


@kernel
def trace_lines(
    mask: Array, darkness: Array, shortest: int, thickest: int, owner: Array, tracks: FloatArray
) -> None:
    """Find the straight lines that run down a picture.

    `tracks[n]` gets the first and last row and column, the thickness, the darkness, the rows
    missing and the scatter about a true line, for line n from 1 on. `owner` gets n where that line,
    and nothing across it, lies.
    """
    count = 1
    for row in range(mask.shape[0] - shortest + 1):
        x = 0
        while x < mask.shape[1] and count < len(tracks):
            start = x
            while x < mask.shape[1] and mask[row, x]:
                x += 1
            if 0 < x - start <= thickest and owner[row, (start + x) // 2] == 0:
                track = tracks[count]
                for mark in (-1, count):  # first only to measure it
                    hits = _follow(mask, darkness, owner, row, start, x, mark, track)
                    length = track[1] - track[0] + 1
                    if length < max(shortest, 7 * track[4]) or hits < 0.35 * length:
                        track[4] = 0
                        break
                if track[4] > 0:
                    count += 1
            x += 1


@inline
def _cheapest_step(costs: FloatArray, row: int, x: int) -> tuple[int, float]:
    best, cost = x, costs[row, x] + 0.0
    if x > 0 and costs[row, x - 1] + _SIDESTEP < cost:
        best, cost = x - 1, costs[row, x - 1] + _SIDESTEP
    if x + 1 < costs.shape[1] and costs[row, x + 1] + _SIDESTEP < cost:
        best, cost = x + 1, costs[row, x + 1] + _SIDESTEP
    return best, cost


@kernel
def find_cuts(
    ink: FloatArray, down: FloatArray, up: FloatArray, paths: IntArray, costs: FloatArray
) -> None:
    """The top-to-bottom paths that cross least ink, through each pixel of a few evenly spaced rows.

    `paths[n]` gets a column for each row, and `costs[n]` the ink crossed. `down` and `up` are
    scratch, of `ink`'s shape.
    """
    height, width = ink.shape
    for y in range(height):
        back = height - 1 - y
        for x in range(width):
            down[y, x] = ink[y, x] + (_cheapest_step(down, y - 1, x)[1] if y else 0.0)
            up[back, x] = ink[back, x] + (_cheapest_step(up, back + 1, x)[1] if y else 0.0)
    anchors = len(paths) // width
    for n in range(len(paths)):
        row, x = (n // width + 1) * height // (anchors + 1), n % width
        costs[n] = down[row, x] + up[row, x] - ink[row, x]
        paths[n, row] = x
        for above in range(row):
            y = row - 1 - above
            paths[n, y] = _cheapest_step(down, y, paths[n, y + 1])[0]
        for y in range(row + 1, height):
            paths[n, y] = _cheapest_step(up, y, paths[n, y - 1])[0]


@kernel
def measure_regions(regions: Array, values: Array, out: Array) -> None:
    """For each region from 1 on: left, top, right, bottom, area, the sums of x, y, xx, xy and yy,
    the length of its outline and its largest value. `out` starts as zeros."""
    height, width = regions.shape
    for y in range(height):
        for x in range(width):
            n = regions[y, x]
            if n > 0:
                if out[n, 4] == 0:
                    out[n, 0], out[n, 1] = x, y
                out[n, 0], out[n, 2], out[n, 3] = min(out[n, 0], x), max(out[n, 2], x + 1), y + 1
                out[n, 4] += 1
                out[n, 5] += x
                out[n, 6] += y
                out[n, 7] += x * x
                out[n, 8] += x * y
                out[n, 9] += y * y
                across = int(x == 0 or regions[y, x - 1] == 0)
                across += int(x == width - 1 or regions[y, x + 1] == 0)
                along = int(y == 0 or regions[y - 1, x] == 0)
                along += int(y == height - 1 or regions[y + 1, x] == 0)
                out[n, 10] += math.sqrt(across * across + along * along)
                out[n, 11] = max(out[n, 11], values[y, x])


@kernel
def draw_glyphs(
    values: Array, pieces: Array, spans: IntArray, frames: FloatArray, context: float, out: Array
) -> None:
    """Draw the pieces `spans[n]` into `out[n]`, and all others at `context` times the brightness.

    `frames[n]` holds the centre (x, y), the scale and the radius of the disc drawn for a pixel.
    """
    side = out.shape[1]
    middle = side / 2  # MNIST's centres of mass lie on pixel 14
    for n in range(len(spans)):
        centre_x, centre_y, scale = frames[n, 0], frames[n, 1], frames[n, 2]
        radius = frames[n, 3] + 0.33
        reach = (middle + 1) / scale
        left, right = max(int(centre_x - reach), 0), min(int(centre_x + reach) + 1, values.shape[1])
        for y in range(max(int(centre_y - reach), 0), min(int(centre_y + reach) + 1, len(values))):
            v = (y - centre_y) * scale + middle
            for x in range(left, right):
                if pieces[y, x] == 0:
                    continue
                own = spans[n, 0] < pieces[y, x] <= spans[n, 1]
                value = values[y, x] * (1.0 if own else context)
                u = (x - centre_x) * scale + middle
                for row in range(max(int(v - radius + 1), 0), min(int(v + radius) + 1, side)):
                    for at in range(max(int(u - radius + 1), 0), min(int(u + radius) + 1, side)):
                        cover = radius - math.sqrt((row - v) * (row - v) + (at - u) * (at - u))
                        out[n, row, at] = max(out[n, row, at], int(value * min(1.5 * cover, 1.0)))


@kernel
def look_up(numbers: Array, table: Array, out: Array) -> None:
    """`out = table[numbers]`, without NumPy's copy of the indices."""
    for y in range(out.shape[0]):
        for x in range(out.shape[1]):
            out[y, x] = table[max(numbers[y, x], 0)]


@kernel
def pool_regions(
    numbers: Array, values: Array, renumber: Array, step: int, new_numbers: Array, new_values: Array
) -> None:
    """Reduce the regions that keep a number. A square takes its largest, so no stroke is lost."""
    for y in range(numbers.shape[0]):
        row = y // step
        for x in range(numbers.shape[1]):
            n = renumber[numbers[y, x]]
            if n > 0:
                column = x // step
                new_numbers[row, column] = max(new_numbers[row, column], n)
                new_values[row, column] = max(new_values[row, column], values[y, x])
