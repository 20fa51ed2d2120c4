"""The perfusion report's figures. They are plain SVG: Matplotlib would take far longer than the analysis."""

import math
from collections.abc import Iterable, Iterator, Sequence

import cv2
import numpy as np
from PIL import Image

from data_pipeline.perfusion.analysis import Analysis
from data_pipeline.perfusion.curves import Region, depth_in
from data_pipeline.perfusion.direction import wash_in_of
from data_pipeline.perfusion.maps import Map
from data_pipeline.perfusion.watershed import runoff
from experiments.report import svg
from experiments.report.page import Picture
from experiments.report.svg import PANEL, TOP, Plot, Span

WIDTH = 1200
COLOURS = {"nodule": "#0072b2", "view": "#0072b2", "rim": "#e69f00", "centre": "#009e73", "surround": "#cc79a7"}
REFLECTOR_COLOUR = "#ff4d4d"
MISSING = (205, 205, 205)
MAP_TITLES = {"AT": "Arrival time, s", "TTP": "Time to peak, s", "PE_dB": "Peak enhancement, dB"}
ARROWS_ACROSS, MOST_DOTS, SHADES = 9, 600, 64


def curve_picture(analysis: Analysis, simulated: bool) -> Picture:
    times, curves = analysis.times, analysis.curves
    up = (0, 1.05 * max(np.nan_to_num(curve, nan=1e-6).max() for curve in curves.values()))
    plots = {"Mean echo power, a.u.": Plot(70, 1000, _span(times), up)}
    main = next(iter(analysis.readings.values())).values
    if main["AT"] is not None and main["RT"] is not None:
        start, end = max(main["AT"] - main["RT"], times[0]), min(main["AT"] + 2.5 * main["RT"], times[-1])
        plots = {"Mean echo power, a.u.": Plot(70, 580, _span(times), up), "Wash-in": Plot(730, 340, (start, end), up)}
    parts: list[str] = []
    for title, plot in plots.items():
        parts += plot.axes(title, "Time, s" if analysis.recording.is_timed else "Frame")
        for name, curve in curves.items():
            colour, reading = COLOURS[name], analysis.readings[name]
            parts.append(svg.dots(plot.points(times, curve), colour, 3 if len(times) > 40 else 6))
            if reading.bolus:
                fine = np.linspace(plot.across[0], min(plot.across[1], reading.until), 200)
                parts.append(svg.curve(plot.points(fine, reading.bolus.at(fine)[0]), colour))
            elif (peak_time := analysis.fit_free[name].values["fit_free_TTP"]) is not None:
                parts.append(svg.curve(plot.points(np.full(2, peak_time), np.array(up)), colour))
    for row, name in enumerate(curves):
        parts.append(svg.text(1095, TOP + 14 + 22 * row, f"● {name.capitalize()}", colour=COLOURS[name]))
    caption = (
        "Linearised time-intensity curves. Dots are measured, and curves are the accepted fits. Where a fit is "
        "rejected, a vertical line marks the fit-free time to peak."
    )
    return _picture("curves", caption, parts, simulated)


def map_picture(analysis: Analysis, simulated: bool) -> Picture:
    regions, peak = analysis.regions, analysis.peak_image
    outlines = [_outline(regions[name], COLOURS[name]) for name in ("nodule", "centre", "surround") if name in regions]
    reflector_note = " Static reflectors, which are left out, are outlined in red." if analysis.reflectors.any() else ""
    outlines += [_outline(analysis.reflectors, REFLECTOR_COLOUR)] if reflector_note else []
    parts = [*_panel(0, "The brightest frame", Image.fromarray(peak), outlines)]
    for column, (name, title) in enumerate(MAP_TITLES.items(), start=1):
        if not np.isfinite(analysis.maps[name]).any():
            caption = f"No pixel has an accepted fit, so there are no maps.{reflector_note}"
            return _picture("maps", caption, parts, simulated)
        scale = cv2.COLORMAP_MAGMA if name == "PE_dB" else cv2.COLORMAP_VIRIDIS
        outline = [_outline(regions["nodule"], "#fff")] if "nodule" in regions else []
        parts += _map_panel(column, title, analysis.maps[name], scale, outline)
    caption = f"Maps from a fit at each pixel. Grey marks those with no accepted fit.{reflector_note}"
    return _picture("maps", caption, parts, simulated)


def direction_picture(analysis: Analysis, simulated: bool) -> Picture:
    recording, filled, flow = analysis.recording, analysis.filling.field, analysis.watershed.field
    nodule, wash_in = analysis.regions["nodule"], wash_in_of(recording)
    assert filled is not None and flow is not None and not isinstance(wash_in, str)
    title, fills = f"Filling time, {'s' if recording.is_timed else 'frames'}", np.isfinite(filled)
    parts = [*_map_panel(0, title, filled, cv2.COLORMAP_VIRIDIS, [_outline(nodule, "#566273")])]

    depths, times = depth_in(nodule)[fills], filled[fills]
    plot = Plot(360, 500, (0, 1), _span(times))
    some = np.random.default_rng(0).permutation(len(times))[:MOST_DOTS]
    line, lag = np.linspace(0, 1, 50), analysis.filling.lag or 0
    fitted = times.mean() + lag * (line - depths.mean())
    shown = np.clip(fitted, *plot.up) == fitted
    parts += plot.axes(title, "Depth, from the outline (0) to the centre (1)")
    parts.append(svg.dots(plot.points(depths[some], times[some]), COLOURS["nodule"], 4))
    parts.append(svg.curve(plot.points(line[shown], fitted[shown]), "#1c2430"))

    network = Image.fromarray(runoff(recording.frames[sum(wash_in) // 2]) // 2)
    title = f"Runoff and its flow: inward {analysis.watershed.trend:+.2f}"
    parts += _panel(3, title, network, [_outline(nodule, "#fff"), *_arrows(flow, nodule)])
    caption = "When each pixel of the nodule fills, against its depth; and the watershed halfway through the wash-in."
    return _picture("direction", caption, parts, simulated)


def _picture(name: str, caption: str, parts: Iterable[str], simulated: bool) -> Picture:
    height = TOP + PANEL + 60
    mark = svg.text(WIDTH - 4, height - 4, "Simulated data", "end", "#a35f00") if simulated else ""
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" font-family="sans-serif" '
    return Picture(name, caption, f'{opening}font-size="14">{"".join(parts)}{mark}</svg>'.encode(), wide=True)


def _panel(column: int, title: str, pixels: Image.Image, overlays: Sequence[str]) -> Iterator[str]:
    """`overlays` are drawn in pixels of the image."""
    (columns, rows), left = pixels.size, column * WIDTH / 4 + 10
    yield svg.text(left, TOP - 10, title)
    yield f'<g transform="translate({left} {TOP}) scale({PANEL / max(rows, columns):.3f})">'
    yield svg.image(pixels, f'width="{columns}" height="{rows}" image-rendering="pixelated"')
    yield f'<g transform="translate(.5 .5)">{"".join(overlays)}</g></g>'


def _map_panel(column: int, title: str, values: Map, scale: int, overlays: Sequence[str]) -> Iterator[str]:
    known, left = np.isfinite(values), column * WIDTH / 4 + 10
    low, high = _span(np.percentile(values[known], [2, 98]))
    colours = cv2.applyColorMap(np.linspace(0, 255, SHADES).astype(np.uint8)[None], scale)[..., ::-1]
    shades = np.where(known, np.interp(values, (low, high), (0, SHADES - 1)).round(), SHADES)
    pixels = Image.fromarray(shades.astype(np.uint8))
    pixels.putpalette(colours.tobytes() + bytes(MISSING))
    yield from _panel(column, title, pixels, overlays)
    bar = Image.fromarray(colours)
    top, width = TOP + 8 + PANEL * values.shape[0] / max(values.shape), PANEL * values.shape[1] / max(values.shape)
    yield svg.image(bar, f'x="{left}" y="{top:.0f}" width="{width:.0f}" height="10" preserveAspectRatio="none"')
    yield svg.text(left, top + 26, f"≤ {low:.1f}") + svg.text(left + width, top + 26, f"≥ {high:.1f}", "end")


def _arrows(flow: np.ndarray, nodule: Region) -> Iterator[str]:
    """Each is a dot with a line that points the way."""
    step = max(round(math.sqrt(nodule.sum()) / ARROWS_ACROSS), 3)
    scale = step / max(float(np.percentile(np.hypot(*flow[nodule].T), 90)), 1e-3)
    starts = np.argwhere(nodule[::step, ::step])[:, ::-1] * step
    ends = starts + flow[starts[:, 1], starts[:, 0]] * scale
    yield svg.lines(np.stack([starts, ends], axis=1), "#ffe14d")
    yield svg.dots(starts, "#ffe14d", max(nodule.shape) / 40)


def _outline(region: Region, colour: str) -> str:
    contours, _ = cv2.findContours(region.astype(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
    return svg.lines((np.concatenate([ring, ring[:1]])[:, 0] for ring in contours), colour)


def _span(values: np.ndarray) -> Span:
    return float(values.min()), float(max(values.max(), values.min() + 0.1))
