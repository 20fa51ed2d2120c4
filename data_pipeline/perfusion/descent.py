"""Levenberg and Marquardt's method for the lognormal bolus, compiled, since a map has thousands of curves.

A vector is (baseline, peak, peak time, log width, σ), for times from 0 to 1. `lognormal.Bolus` defines the curve.
"""

import math

import numpy as np
from jaxtyping import Float, Float32
from numpy import float32 as f32

from data_pipeline.perfusion.compiled import compiled

Samples = Float32[np.ndarray, "samples"]
Vector = Float[np.ndarray, "5"]
Products = Float[np.ndarray, "6 6"]
"""The inner products of the five derivatives and the residual, on and above the diagonal."""

SIGMA_RANGE = (0.05, 2.5)
MOST_STEPS = 60
TOLERANCE = 1e-5
"""The fit ends when a step promises to remove less than this share of the squared error."""
REACH = 7.0
"""Past this z nothing is left of the curve, and far tinier numbers are slow."""


@compiled()
def descend(
    times: Samples, curves: Float32[np.ndarray, "curves samples"], vectors: Float[np.ndarray, "curves 5"]
) -> Float[np.ndarray, "curves"]:
    """Improves each curve's vector in place, and returns the squared errors."""
    lowest = (-np.inf, 0.0, -1.0, math.log(0.1 / len(times)), SIGMA_RANGE[0])
    highest = (np.inf, np.inf, 2.0, math.log(4.0), SIGMA_RANGE[1])
    errors, trial, step = np.empty(len(curves)), np.empty(5), np.empty(5)
    known, tried, system = np.empty((6, 6)), np.empty((6, 6)), np.empty((6, 6))
    for index in range(len(curves)):
        curve, vector, damping = curves[index], vectors[index], 1e-2
        _multiply(times, curve, vector, known)
        for _ in range(MOST_STEPS):
            for row in range(5):
                for column in range(row, 6):
                    system[row, column] = known[row, column]
                pressed = vector[row] <= lowest[row] if known[row, 5] < 0 else vector[row] >= highest[row]
                system[row, row] += 1e30 if pressed else damping * (known[row, row] + 1e-6)
            if not _solve(system, step) > TOLERANCE * known[5, 5]:
                break
            for row in range(5):
                trial[row] = min(max(vector[row] + step[row], lowest[row]), highest[row])
            _multiply(times, curve, trial, tried)
            if tried[5, 5] < known[5, 5]:
                known, tried, damping = tried, known, max(damping / 5, 1e-5)
                for row in range(5):
                    vector[row] = trial[row]
            else:
                damping *= 10
        errors[index] = known[5, 5]
    return errors


@compiled()
def _solve(system: Products, step: Vector) -> float:
    """Eliminates in place. Returns by how much the step promises to lower the squared error."""
    promise = 0.0
    for pivot in range(5):
        inverse = 1 / system[pivot, pivot]
        promise += system[pivot, 5] ** 2 * inverse
        for row in range(pivot + 1, 5):
            for column in range(row, 6):
                system[row, column] -= system[pivot, row] * inverse * system[pivot, column]
    for row in range(4, -1, -1):
        rest = system[row, 5]
        for column in range(row + 1, 5):
            rest -= system[row, column] * step[column]
        step[row] = rest / system[row, row]
    return promise


@compiled(reorder=True)
def _multiply(times: Samples, curve: Samples, vector: Vector, products: Products) -> None:
    """Each sum has a name of its own, which keeps it in a register. a to d are derivatives; the baseline's is 1."""
    baseline, peak, peak_time, sigma = f32(vector[0]), f32(vector[1]), f32(vector[2]), f32(vector[4])
    per_width, per_sigma = f32(math.exp(-vector[3])), f32(1) / sigma
    least, most = f32(math.exp(-REACH * sigma)), f32(math.exp(REACH * sigma))
    sa = sb = sc = sd = sr = aa = ab = ac = ad = ar = bb = bc = bd = br = cc = cd = cr = dd = dr = rr = f32(0)
    for index in range(len(times)):
        offset = (times[index] - peak_time) * per_width
        stretch = min(max(f32(1) + sigma * offset, least), most)
        z = _log(stretch) * per_sigma
        a = _exp(f32(-0.5) * z * z) if stretch > least else f32(0)
        steepness = peak * a * z / stretch
        b, c = steepness * per_width, steepness * offset
        d, r = (peak * a * z * z - c) * per_sigma, curve[index] - baseline - peak * a
        sa, sb, sc, sd, sr = sa + a, sb + b, sc + c, sd + d, sr + r
        aa, ab, ac, ad, ar = aa + a * a, ab + a * b, ac + a * c, ad + a * d, ar + a * r
        bb, bc, bd, br = bb + b * b, bc + b * c, bd + b * d, br + b * r
        cc, cd, cr, dd, dr, rr = cc + c * c, cd + c * d, cr + c * r, dd + d * d, dr + d * r, rr + r * r
    p = products
    p[0, 0], p[0, 1], p[0, 2], p[0, 3], p[0, 4], p[0, 5] = len(times), sa, sb, sc, sd, sr
    p[1, 1], p[1, 2], p[1, 3], p[1, 4], p[1, 5] = aa, ab, ac, ad, ar
    p[2, 2], p[2, 3], p[2, 4], p[2, 5] = bb, bc, bd, br
    p[3, 3], p[3, 4], p[3, 5], p[4, 4], p[4, 5], p[5, 5] = cc, cd, cr, dd, dr, rr


# The C library's log and exp take one number at a time. These are plain arithmetic, which the compiler vectorises.
@compiled(reorder=True)
def _log(x: f32) -> f32:
    bits = f32(x).view(np.int32)
    exponent = np.int32(np.int32(bits - 0x3F3504F3) >> 23)  # leaves a mantissa from √½ to √2
    mantissa = np.int32(bits - np.int32(exponent << 23)).view(f32)
    s = (mantissa - f32(1)) / (mantissa + f32(1))
    q = s * s
    return f32(exponent) * f32(math.log(2)) + s * (f32(2) + q * (f32(2 / 3) + q * (f32(2 / 5) + q * f32(2 / 7))))


@compiled(reorder=True)
def _exp(x: f32) -> f32:
    """For -80 < x ≤ 0."""
    twos = np.int32(np.floor(x * f32(1 / math.log(2)) + f32(0.5)))
    r = x - f32(twos) * f32(math.log(2))
    tail = f32(1 / 6) + r * (f32(1 / 24) + r * (f32(1 / 120) + r * f32(1 / 720)))
    return (f32(1) + r * (f32(1) + r * (f32(0.5) + r * tail))) * np.int32((twos + 127) << 23).view(f32)
