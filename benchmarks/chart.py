"""Results as an SVG bar chart."""

from html import escape

from .contenders import US, load
from .report import CAPTION
from .scenarios import Results


def draw(results: Results) -> str:
    """One panel of bars for each scenario that has peers, best first, each panel on its own scale."""
    # Mid-tones read on white and on black; a media query would follow the system's theme, not the page's.
    text, ours, theirs = "#768390", "#2f81f7", "#9aa4af"
    panel_width, label_width, bar_width, line = 440, 115, 230, 21
    # A lone bar compares nothing. Panels of like height share a row.
    panels = sorted((panel for panel in results.items() if len(panel[1]) > 1), key=lambda panel: -len(panel[1]))
    shapes, top = [], 10
    for first in range(0, len(panels), 2):
        pair = panels[first : first + 2]
        for column, (scenario, figures) in enumerate(pair):
            left, y = 10 + column * panel_width, top + 14
            title = scenario.title + (" (lower is better)" if scenario.is_time else "")
            shapes.append(f'<text x="{left}" y="{y}" font-size="14" font-weight="600">{escape(title)}</text>')
            x = left + label_width
            for name in sorted(figures, key=figures.get, reverse=not scenario.is_time):
                y += line
                width = max(1, round(bar_width * figures[name] / max(figures.values())))
                style = f' fill="{ours}" font-weight="600"' if name == US else ""
                shapes += [
                    f'<text x="{x - 8}" y="{y}" text-anchor="end"{style}>{load(name).package}</text>',
                    f'<rect x="{x}" y="{y - 12}" width="{width}" height="15" rx="2" '
                    f'fill="{ours if name == US else theirs}"/>',
                    f'<text x="{x + width + 6}" y="{y}"{style}>{scenario.show(figures[name])}</text>',
                ]
        top += 40 + line * max(len(figures) for _, figures in pair)
    shapes.append(f'<text x="10" y="{top + 4}" font-size="12">{CAPTION}</text>')
    width, height = 2 * panel_width, top + 16
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
            f'viewBox="0 0 {width} {height}" role="img" '
            f'font-family="system-ui, sans-serif" font-size="13" fill="{text}">',
            "<title>Throughput and latency of PostgreSQL job queues</title>",
            *shapes,
            "</svg>\n",
        ]
    )
