"""The least of SAS's own two formats that a reader needs, since no library at hand writes them.

Both are the 32-bit, little-endian kind, with one page of content.
"""

import struct

PAGE = 2**15
_MAGIC = bytes(12) + bytes.fromhex("c2ea8160b31411cfbd92080009c7318c181f1011")
_UTF8 = 20


def _block(size, *fields):
    """Zeros, but for each field's bytes at its offset."""
    block = bytearray(size)
    for offset, content in fields:
        block[offset : offset + len(content)] = content
    return bytes(block)


def _header(kind, pages):
    magic = _MAGIC[:15] + kind + _MAGIC[16:]
    sizes = struct.pack("<III", 1024, PAGE, pages)
    fields = (0, magic), (37, b"\1"), (39, b"1"), (70, bytes([_UTF8])), (196, sizes)
    return _block(1024, *fields, (216, b"9.0401M0"))


def sas7bdat(frame, formats=None):
    """Numbers and texts of up to 16 bytes. `formats` gives columns a format, by name."""
    formats, text = formats or {}, bytearray(28)

    def refer(name):
        start = len(text)
        text.extend(name.encode().ljust(32))
        return struct.pack("<HHH", 0, start, len(name.encode()))

    is_text = [dtype.kind not in "iuf" for dtype in frame.dtypes]
    widths = [16 if kind else 8 for kind in is_text]
    names = b"".join(refer(name) + bytes(2) for name in frame)
    layout = b"".join(
        struct.pack("<IIHBx", sum(widths[:n]), widths[n], 0, 2 if is_text[n] else 1)
        for n in range(len(widths))
    )
    shown = [
        _block(52, (0, b"\xfe\xfb\xff\xff"), (34, refer(formats.get(name, "")))) for name in frame
    ]
    counts = (20, struct.pack("<II", sum(widths), len(frame))), (60, struct.pack("<I", len(frame)))
    parts = [
        _block(480, (0, b"\xf7" * 4), *counts),
        b"\xf6" * 4 + struct.pack("<II", len(widths), 0),
        b"\xfd\xff\xff\xff" + struct.pack("<H", len(text) - 8) + text[2:],
        b"\xff" * 4 + struct.pack("<H6x", len(names) + 8) + names + bytes(8),
        b"\xfc\xff\xff\xff" + struct.pack("<H6x", len(layout) + 8) + layout + bytes(8),
        *shown,
    ]
    fields, end = [(16, struct.pack("<HHH", 0, len(parts), len(parts)))], PAGE
    for number, part in enumerate(parts):
        end -= len(part)
        fields += [(end, part), (24 + 12 * number, struct.pack("<II", end, len(part)))]
    rows = b"".join(
        value.encode().ljust(16) if kind else struct.pack("<d", value)
        for row in frame.itertuples(index=False)
        for value, kind in zip(row, is_text, strict=True)
    ).replace(struct.pack("<d", float("nan")), bytes.fromhex("0000000000feffff"))
    data = _block(PAGE, (16, struct.pack("<HH", 0x100, len(frame))), (24, rows))
    return _header(b"\x60", 2) + _block(PAGE, *fields) + data


def sas7bcat(name, labels):
    """A catalog of one format, which labels numbers from 0 up."""
    entries = b"".join(
        _block(30, (2, struct.pack("<H", 24)), (10, bytes([n])), (22, struct.pack(">d", -code)))
        for n, code in enumerate(map(float, labels))
    )
    words = (label.encode() for label in labels.values())
    texts = b"".join(bytes(8) + struct.pack("<H", len(word)) + word + b"\0" for word in words)
    counts = struct.pack("<II", len(labels), len(labels))
    entry = _block(106, (8, name.encode().ljust(8)), (38, counts)) + entries + texts
    index = _block(PAGE, (856, b"XLSR" + struct.pack("<IH", 3, 16)), (906, b"O"))
    page = _block(PAGE, (22, struct.pack("<H", len(entry))), (32, entry))
    return _header(b"\x63", 3) + bytes(PAGE) + index + page
