from specrace.speculation.heads import loading  # MOVED: the whole file.


def open_head(name: object) -> tuple[loading.SeparateHead, str] | None:
    return None if (head := loading.open_head(name)) is None else (head, "")
