"""What the linters miss: circles of imports within a package, and the width of the SQL."""

import grimp

from tests.support import ROOT

LARGEST_CIRCLE = 4
WIDEST_LINE = 120


def test_no_circle_of_imports_is_larger_than_four_files():
    graph = grimp.build_graph("queuety_async", cache_dir=None)
    circles = {
        frozenset({module} | graph.find_upstream_modules(module) & graph.find_downstream_modules(module))
        for module in graph.modules
    }
    assert [sorted(circle) for circle in circles if len(circle) > LARGEST_CIRCLE] == []
    assert any("queuety_async.core.job" in circle and len(circle) > 1 for circle in circles), "typing imports count"


def test_no_line_of_sql_is_wider_than_120_columns():
    widths = {
        f"{path.relative_to(ROOT)}:{number}": len(line)
        for path in (ROOT / "queuety_async").rglob("*.sql")
        for number, line in enumerate(path.read_text("utf-8").splitlines(), 1)
    }
    assert widths
    assert [place for place, width in widths.items() if width > WIDEST_LINE] == []
