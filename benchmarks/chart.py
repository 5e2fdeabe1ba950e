"""The throughput table as grouped bars, in SVG."""

from html import escape

from benchmarks.results import OURS, Result, contender_names, figure

# Mid-tones, with no background, so that they read on a light page and on a dark one.
_INK, _OUR_COLOUR = "#768390", "#2f81f7"
_PEER_COLOURS = "#d9822b", "#b39a2e", "#3fa372", "#a371d6", "#c9667f", "#8b949e"
_WIDTH, _LEFT, _LONGEST_BAR, _ROW, _GAP, _TOP = 760, 250, 440, 18, 16, 44


def draw(results: dict[str, Result]) -> str:
    peers = [name for name in contender_names(results) if name != OURS]
    colours = {OURS: _OUR_COLOUR} | dict(zip(peers, _PEER_COLOURS, strict=False))
    parts = [_text(8, 20, "Output tokens per second. Each workload has its own scale.")]
    y = _TOP
    for workload, result in results.items():
        speeds = result.medians()
        parts.append(_text(8, y + 12, workload, 'font-weight="bold" font-size="15"'))
        if ratio := result.over_best_peer():
            parts.append(_text(8, y + 12 + _ROW, f"{ratio:.2f}x best peer"))
        for name, speed in speeds.items():
            length = round(_LONGEST_BAR * speed / max(speeds.values()))
            weight = 'font-weight="bold"' if name == OURS else ""
            parts += [
                _text(_LEFT - 8, y + 12, name, f'text-anchor="end" {weight}'),
                f'<rect x="{_LEFT}" y="{y}" width="{length}" height="15" fill="{colours[name]}"/>',
                _text(_LEFT + length + 6, y + 12, figure(speed), weight),
            ]
            y += _ROW
        y += _GAP
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{y}" role="img" '
        f'viewBox="0 0 {_WIDTH} {y}" font-family="sans-serif" font-size="13" fill="{_INK}">'
    )
    title = f"<title>Throughput of {OURS} and its peers</title>"
    return "\n".join([opening, title, *parts, "</svg>\n"])


def _text(x: int, y: int, words: str, attributes: str = "") -> str:
    return f'<text x="{x}" y="{y}" {attributes}>{escape(words)}</text>'
