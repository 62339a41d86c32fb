"""Print results as Markdown tables, in the format that the docs use."""


def print_table(header, rows):
    """Print `header`, then each of `rows` as soon as the iterable produces it."""
    print_row(header)
    print_row(["---"] * len(header))
    for row in rows:
        print_row(row)
    print()


def print_row(cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
