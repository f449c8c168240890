from pipecfg import Content


def stamp(document: Content, text: str) -> Content:
    """Fill the blank field of our letter paper. The text is padded to fit, so that no offset in the file moves."""
    blank = b"(" + b" " * 24 + b")"
    escaped = text.replace("\\", "\\\\").replace("(", "\\(").replace(")", "\\)").encode("cp1252")
    if blank not in document.data or len(escaped) > 24:
        raise ValueError(f"{document.name} has no room for this stamp")
    return document.replace(data=document.data.replace(blank, b"(" + escaped.ljust(24) + b")", 1))
