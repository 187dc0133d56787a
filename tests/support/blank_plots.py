"""Rendering a report's plots takes longer than most tests' runs, and few tests look at them."""


def save_blank(figure, file, format, **options):
    file.write(b'<svg xmlns="http://www.w3.org/2000/svg"/>' if format == "svg" else b"%PDF")
