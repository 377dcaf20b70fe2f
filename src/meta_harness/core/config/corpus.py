"""The `[corpus]` table."""

from meta_harness.core.config.section import Section


class CorpusConfig(Section):
    """What `self.corpus` searches, and what `self.embed` runs. Paths are relative to the workspace."""

    files: tuple[str, ...] = ()
    """Files of documents, in any format that a dataset may have. Default: each dataset's train split."""
    text: str | tuple[str, ...] = "text"
    """The column of those files that is searched, or several."""
    label: str | None = None
    """The column that holds a document's label or solution, if there is one."""
    metadata: tuple[str, ...] = ()
    """Further columns, which a harness is given and can filter on."""
    encoding: str | None = None
    """The encoding of text files, such as `cp1252` or `gb18030`. Default: UTF-8 or UTF-16."""
    sheet: str | None = None
    """The sheet of a workbook. Default: the only one that has the columns."""
    embedding_model: str = "Xenova/all-MiniLM-L6-v2"
    """A Hugging Face name or a folder, with `onnx/model.onnx` and `tokenizer.json`. Pooled by the mean."""
