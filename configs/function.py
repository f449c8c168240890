def add_slug(table, column):
    return table.assign(slug=table[column].str.lower().str.replace(" ", "-"))
