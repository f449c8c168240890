def test_a_context_shows_its_graph_and_results_or_its_faults(project):
    pc = project.context("- '<b>job': [use: 1]")
    pc.execute()
    page = pc._repr_html_()
    assert "<svg" in page and "<li><b>&lt;b&gt;job</b>: int</li>" in page
    assert "Did you mean &#x27;now&#x27;" in project.context("- nwo")._repr_html_()


def test_the_store_is_escaped_and_masked(project, monkeypatch):
    monkeypatch.setenv("SHOP_KEY", "sesame" * 20)
    config = """
        - rows: [use: [{"<i>": "<script>", key: "${secret('SHOP_KEY')}"}], limit: 5]
        - value: [use: {value: {key: "${secret('SHOP_KEY')}"}}]
        """
    page = project.context(config).execute()._repr_html_()
    assert "1 row, 2 columns" in page and "<td>&lt;script&gt;</td><td>***</td>" in page
    assert "sesame" not in page and "<i>" not in page


def test_a_lazy_table_is_not_computed(project):
    project.write("a.csv", "n\n731\n")
    store = project.context("- a: [read: a.csv]\n- b: [use: 'context:a', aggregate: {rows: count(*)}]").execute()
    page = store._repr_html_()
    assert "<th>n</th>" in page and "731" not in page and store.raw["a"].known_rows is None
