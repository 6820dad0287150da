"""import-linter keeps imports pointing down between packages. This keeps circles small within them."""

import grimp

LARGEST_CIRCLE = 4


def test_no_circle_of_imports_is_larger_than_four_files():
    graph = grimp.build_graph("queuety_async", cache_dir=None)
    circles = {
        frozenset({module} | graph.find_upstream_modules(module) & graph.find_downstream_modules(module))
        for module in graph.modules
    }
    assert [sorted(circle) for circle in circles if len(circle) > LARGEST_CIRCLE] == []
    assert any("queuety_async.core.job" in circle and len(circle) > 1 for circle in circles), "typing imports count"
