"""Reads the text files that users give. Whatever is not text is refused, with the command that converts it."""

import io
import shlex
import sys
from pathlib import Path

from ..errors import InvalidRequest

STANDARD_INPUT = "-"
# Each kind has the bytes with which its files begin, and the command that makes text of one.
CONVERTERS = [
    (b"%PDF-", "a PDF", "pdftotext -layout {} text.txt"),
    (b"\xd0\xcf\x11\xe0", "an old Office file", "soffice --headless --convert-to txt {}"),
    (b"{\\rtf", "an RTF file", "pandoc {} -t plain -o text.txt"),
    (b"\x1f\x8b", "compressed", "gzip -dc {} > text.txt"),
    (b"\xfd7zXZ\0", "compressed", "xz -dc {} > text.txt"),
    (b"\x28\xb5\x2f\xfd", "compressed", "zstd -dc {} > text.txt"),
    *((b"BZh%d1AY&SY" % level, "compressed", "bzip2 -dc {} > text.txt") for level in range(1, 10)),
    (b"7z\xbc\xaf\x27\x1c", "an archive", "7z x {}"),
]
ZIP, ZIPPED_DOCUMENTS = b"PK\x03\x04", (".docx", ".odt", ".epub")


def read_context(paths: list[Path], encoding: str | None) -> str:
    """Joins the files with a blank line. All white space stays, but for the blank lines at the end of each."""
    return "\n\n".join(without_blank_lines(read_text(file, "context", encoding)) for file in files_of(paths))


def files_of(paths: list[Path]) -> list[Path]:
    return [file for path in paths for file in (_files_in(path) if path.is_dir() else [path])]


def without_blank_lines(text: str) -> str:
    """Drops those at the end, and the last line's own ending."""
    visible = text.rstrip()
    return visible + text[len(visible) :].partition("\n")[0].removesuffix("\r")


def _files_in(folder: Path) -> list[Path]:
    """Returns those at any depth that are not hidden, in the order of their names."""
    try:
        entries = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    except OSError as error:
        raise InvalidRequest(f"cannot read the context {str(folder)!r}: {error.strerror}") from error
    if not (files := files_of(entries)):
        raise InvalidRequest(f"the context {str(folder)!r} is a folder without files")
    return files


def read_text(path: Path, what: str, encoding: str | None) -> str:
    """Every kind of line ending becomes a line feed."""
    named = f"the {what} {str(path)!r}"
    try:
        content = sys.stdin.buffer.read() if str(path) == STANDARD_INPUT else path.read_bytes()
    except OSError as error:
        raise InvalidRequest(f"cannot read {named}: {error.strerror}") from error
    _refuse_documents(content, path, named)
    advice = "save it as UTF-8" + (what == "context") * ", or name its encoding with --encoding, such as cp1252"
    try:
        text = io.TextIOWrapper(io.BytesIO(content), encoding or "utf-8").read().removeprefix("\ufeff")
    except LookupError:
        raise InvalidRequest(f"--encoding {encoding!r} is not a known text encoding") from None
    except UnicodeError as error:
        raise InvalidRequest(
            f"{named} is not {encoding or 'UTF-8'} ({getattr(error, 'reason', error)}): {advice}"
        ) from None
    if "\0" in text:
        raise InvalidRequest(f"{named} is not {encoding or 'UTF-8'} text, as it has NUL bytes: {advice}")
    if not text.strip():
        raise InvalidRequest(f"{named} is empty")
    return text


def _refuse_documents(content: bytes, path: Path, named: str) -> None:
    is_document = path.suffix.lower() in ZIPPED_DOCUMENTS
    zipped = ("an office file", "pandoc {} -t plain -o text.txt") if is_document else ("an archive", "unzip {}")
    for start, kind, command in [*CONVERTERS, (ZIP, *zipped)]:
        if content.startswith(start):
            raise InvalidRequest(
                f"{named} is {kind}, not text: convert it with `{command.format(shlex.quote(str(path)))}`"
            )
