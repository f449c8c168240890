import grimp


def test_no_module_imports_itself_by_way_of_others():
    graph = grimp.build_graph("pipecfg", cache_dir=None)
    upstream = {module: graph.find_upstream_modules(module) for module in graph.modules}
    assert [(one, other) for one in upstream for other in upstream[one] if one in upstream[other]] == []
