"""The shape of the import graph, beyond the layers that import-linter holds."""

import graphlib

import grimp


def test_no_module_imports_itself_through_others():
    """Imports inside functions and under TYPE_CHECKING count too."""
    graph = grimp.build_graph(
        "warptune",
        "warptune_service",
        "warptune_tuner",
        "warptune_runtime",
        "warptune_schemas",
        cache_dir=None,
    )
    imports = {module: graph.find_modules_directly_imported_by(module) - {module} for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(imports)
