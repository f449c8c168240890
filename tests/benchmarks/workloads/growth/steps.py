def all_names(*, count):
    return {f"k{n}": f"name {n}" for n in range(count)}


def name_of(*, id, names):
    return names[f"k{id}"]


def add_name(record, names):
    record["name"] = names[f"k{record['id']}"]


def count(items):
    return len(items)
