def add_one(input=None):
    return (input or 0) + 1
