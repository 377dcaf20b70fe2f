"""A folder of Markdown, text, HTML and PDF files, as whole documents."""

import os
import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing
from hashlib import sha256
from pathlib import Path
from typing import TYPE_CHECKING

from meta_harness.core.config.task import CorpusConfig
from meta_harness.core.extras import needs_extra
from meta_harness.core.media import PDFIUM
from meta_harness.errors import InputError

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec
from meta_harness.records import digest, is_ignored
from meta_harness.store.files import write_text, writing

FORMAT = 1
"""Raised whenever the same files would give other texts or other passages."""
_PLAIN = (".md", ".markdown", ".mdx", ".txt", ".text", ".rst")
_HTML = (".html", ".htm", ".xhtml")
_SUFFIXES = (*_PLAIN, *_HTML, ".pdf")
_NOT_CONTENT = "head, script, style, template, noscript, svg, nav, [role=navigation], a.headerlink"
_MOST_NAMED = 10


class _UnreadableError(Exception):
    """Names one file, and the cause."""


class DocumentFolder:
    """Listed on creation. Raises InputError unless it holds documents."""

    def __init__(self, root: Path, config: CorpusConfig, cache: Path | None = None) -> None:
        """`cache` is a folder for the texts of HTML pages, which are slow to convert."""
        self._cache = cache
        self.path, self._encoding = root / (config.folder or ""), config.encoding
        if root.resolve().is_relative_to(self.path.resolve()):
            raise InputError(
                f"The folder of documents {self.path} holds the workspace, whose data candidates must not "
                "read. Keep the documents in a folder of their own."
            )
        from pathspec import GitIgnoreSpec

        excluded = GitIgnoreSpec.from_lines(config.exclude or ())
        try:
            found = sorted(_walk(self.path, "", excluded, ()))
        except OSError as error:
            raise InputError(
                f"The folder of documents cannot be read: {error.filename}: {error.strerror}."
            ) from None
        self.files = {_printable(name): self.path / name for name in found if _suffix(name) in _SUFFIXES}
        """By their names, which are their paths below the folder."""
        self.notes: list[str] = []
        """For the user. Reading adds to them."""
        if others := Counter(_suffix(name) for name in found if _suffix(name) not in _SUFFIXES):
            kinds = ", ".join(
                f"{n:,} {_printable(kind) or 'with no ending'}" for kind, n in others.most_common(8)
            )
            self.notes.append(f"{self.path}: files of other kinds are not read: {kinds}.")
        if not self.files:
            raise InputError(
                " ".join([f"{self.path} has no file ending in {', '.join(_SUFFIXES)}.", *self.notes])
            )

    def read(self, check: Callable[[], None] = lambda: None) -> dict[str, str]:
        """Each document's text, by name. Raises one InputError for all the files that cannot be read."""
        texts, problems = {}, []
        for name, path in self.files.items():
            check()
            try:
                texts[name] = self._text(path)
            except _UnreadableError as error:
                problems.append(_printable(str(error)))
            except OSError as error:
                problems.append(f"{_printable(str(path))} cannot be read: {error.strerror}.")
        if problems:
            more = [f"… and {len(problems) - _MOST_NAMED:,} more."] * (len(problems) > _MOST_NAMED)
            advice = "To go without a file, list it in `exclude` under [corpus] (init: --corpus-exclude)."
            raise InputError("\n".join([*problems[:_MOST_NAMED], *more, advice]))
        if empty := [name for name, text in texts.items() if not text]:
            self.notes.append(f"{self.path}: no text in {', '.join(empty[:3])} ({len(empty):,} in all).")
        if len(empty) == len(texts):
            raise InputError(self.notes[-1])
        return texts

    def _text(self, path: Path) -> str:
        if (suffix := _suffix(path.name)) == ".pdf":
            text = self._pdf_text(path)
        else:
            text = self._page_text(path) if suffix in _HTML else _decoded(path, self._encoding)
        text = re.sub(r"\r\n?", "\n", text).replace("\N{NO-BREAK SPACE}", " ").replace("\N{SOFT HYPHEN}", "")
        return unicodedata.normalize("NFC", text).strip()

    def _page_text(self, path: Path) -> str:
        if not self._cache:
            return _html_text(path, self._encoding)
        kept = self._cache / digest(FORMAT, self._encoding, sha256(path.read_bytes()).hexdigest(), length=32)
        if not kept.exists():
            text = _html_text(path, self._encoding)
            with writing(kept):
                self._cache.mkdir(parents=True, exist_ok=True)
                write_text(kept, text)
        return kept.read_text(encoding="utf-8")

    def _pdf_text(self, path: Path) -> str:
        with needs_extra("documents", f"Reading {path}"):
            import pypdfium2
            from pypdfium2 import raw

        texts, pictures = [], []
        try:
            with PDFIUM, closing(pypdfium2.PdfDocument(path.read_bytes())) as pdf:
                for number, page in enumerate(pdf, 1):
                    with closing(page):
                        texts.append(page.get_textpage().get_text_bounded().strip())
                        # A scanner may stamp a page number or its own name on the picture.
                        if len(texts[-1]) < 40 and any(page.get_objects([raw.FPDF_PAGEOBJ_IMAGE])):
                            pictures.append(number)
        except pypdfium2.PdfiumError as error:
            if error.err_code in (raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY):
                raise _UnreadableError(f"{path} is encrypted. Save a copy without the password.") from None
            raise _UnreadableError(f"{path} is damaged, or is no PDF: {error}") from None
        if len(pictures) == len(texts) or not any(texts):
            raise _UnreadableError(
                f"{path} has no text to read: it is a scan or a drawing. Add text by OCR, as `ocrmypdf` does."
            )
        if pictures:
            self.notes.append(
                f"{path}: {len(pictures):,} of {len(texts):,} pages, from page {pictures[0]}, are pictures "
                "and are not read. If they are scans, add text by OCR."
            )
        # PDFium marks a hyphen at the end of a line with U+0002.
        return "\n\n".join(filter(None, texts)).replace("\x02", "")


def _walk(folder: Path, prefix: str, excluded: "GitIgnoreSpec", above: tuple[Path, ...]) -> Iterator[str]:
    """Follows links, except to a folder above. Hidden files are left out."""
    above = (*above, folder.resolve())
    for entry in list(os.scandir(folder)):
        name = prefix + entry.name
        if is_ignored(entry.name) or excluded.match_file(name + "/" * entry.is_dir()):
            continue
        if entry.is_file():
            yield name
        elif entry.is_dir() and not any(each.is_relative_to(os.path.realpath(entry)) for each in above):
            yield from _walk(Path(entry), f"{name}/", excluded, above)


def _suffix(name: str) -> str:
    return os.path.splitext(name)[1].lower()


def _printable(name: str) -> str:
    """A file's name need not be UTF-8."""
    return os.fsencode(name).decode(errors="backslashreplace")


def _decoded(path: Path, encoding: str | None) -> str:
    from meta_harness.inputs.datasets.text_files import read_text

    try:
        text = read_text(path, encoding)
    except InputError as error:
        raise _UnreadableError(error) from None
    if "\0" in text:
        raise _UnreadableError(f"{path} is not text: it holds zero bytes. Save it as UTF-8.")
    return text


def _html_text(path: Path, encoding: str | None) -> str:
    """The page's main content as Markdown, which keeps its headings, lists and tables."""
    with needs_extra("documents", f"Reading {path}"):
        import lxml  # noqa: F401 - the parser that Beautiful Soup is asked for below
        from bs4 import BeautifulSoup, UnusualUsageWarning
        from bs4.dammit import EncodingDetector
        from markdownify import MarkdownConverter

    data = path.read_bytes()
    marked = EncodingDetector.strip_byte_order_mark(data)[1]
    declared = marked or EncodingDetector.find_declared_encoding(data, is_html=True)
    # As in a browser: pages that declare these are written in their superset.
    encoding = "cp1252" if declared in ("iso-8859-1", "latin1", "us-ascii") else declared or encoding
    with warnings.catch_warnings(action="ignore", category=UnusualUsageWarning):
        page = BeautifulSoup(_decoded(path, encoding), "lxml")
    title = " ".join(page.title.get_text().split()) if page.title else ""
    for tag in page.select(_NOT_CONTENT):
        tag.extract()
    converter = MarkdownConverter(
        heading_style="atx",
        bullets="-",
        strip=["a", "img", "b", "strong", "i", "em"],
        escape_asterisks=False,
        escape_underscores=False,
        table_infer_header=True,
    )
    content = page.select_one("main, [role=main]") or page
    try:
        text = converter.convert_soup(content).strip()
    except RecursionError:
        raise _UnreadableError(f"{path} nests its elements too deeply. Close its tags.") from None
    return f"# {title}\n\n{text}" if title and text and not content.h1 else text
