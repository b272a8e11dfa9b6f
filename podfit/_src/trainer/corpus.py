"""Text and JSONL files as one array of tokens on disk, so that any row of any batch can be read at once."""

import hashlib
import itertools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import numpy as np
import tokenizers

from podfit._src.errors import PodfitError
from podfit._src.files import read_input, write_atomically
from podfit._src.settings.schema import Settings
from podfit._src.trainer import hub

MAX_LINE_CHARACTERS = 64 * 2**20
_PARAGRAPH_CHARACTERS = 2**20  # a text with no blank lines is cut at a line's end past this
_DOCUMENTS_AT_ONCE = 256
_USUAL_ENDS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]")


class Corpus(NamedTuple):
    tokens: np.ndarray
    ends: np.ndarray  # where each document ends
    identity: str


def prepare(files: Sequence[Path], settings: Settings, folder: Path) -> Corpus:
    """Tokenize into `folder`, unless an earlier run has."""
    tokenizer, end = _tokenizer(settings)
    if (size := tokenizer.get_vocab_size()) > settings.vocab_size:
        raise PodfitError(f"The tokenizer has {size:,} tokens, and the model's vocab_size is {settings.vocab_size:,}.")
    forms = [_is_jsonl(file, settings) for file in files]
    digest = hashlib.sha256(repr((tokenizer.to_str(), end, settings.train_data_columns, forms)).encode())
    for file in files:
        with file.open("rb") as opened:
            digest.update(hashlib.file_digest(opened, "sha256").digest())
    identity = digest.hexdigest()[:16]
    tokens, ends = folder / f"{identity}.tokens", folder / f"{identity}.ends"
    folder.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(folder / "lock"):
        if not ends.exists():  # written last, so the tokens are whole if it is there
            documents = (text for file in files for text in _documents(file, settings))
            write_atomically(ends, _tokenize(documents, tokenizer, end, tokens).tobytes())
    return Corpus(np.memmap(tokens, "<i4", "r"), np.memmap(ends, "<i8", "r"), identity)


def _tokenize(documents: Iterator[str], tokenizer: Any, end: int | None, path: Path) -> np.ndarray:
    lengths: list[int] = []
    with path.open("wb") as file:
        while texts := list(itertools.islice(documents, _DOCUMENTS_AT_ONCE)):
            for encoding in tokenizer.encode_batch(texts):
                ids = list(encoding.ids)
                if end is not None and ids[-1:] != [end]:
                    ids.append(end)
                if len(ids) > 1:  # one token has no next one to predict
                    file.write(np.array(ids, "<i4").tobytes())
                    lengths.append(len(ids))
    if not lengths:
        raise PodfitError("dataset_path holds no text.")
    return np.cumsum(lengths, dtype="<i8")


def _tokenizer(settings: Settings) -> tuple[Any, int | None]:
    """The tokenizer, and the token that ends a document."""
    key = "tokenizer_path" if settings.tokenizer_path else "load_parameters_path"
    path = hub.local_path(key, getattr(settings, key), "tokenizer.json", "tokenizer_config.json")
    folder = path if path.is_dir() else path.parent
    file = (
        path
        if path.suffix.lower() == ".json" or (settings.tokenizer_path and path.is_file())
        else folder / "tokenizer.json"
    )
    config = folder / "tokenizer_config.json"
    try:
        tokenizer = tokenizers.Tokenizer.from_str(file.read_text(encoding="utf-8-sig"))
        named = json.loads(read_input(config)).get("eos_token") if config.exists() else None
    except Exception as error:  # the library raises plain exceptions
        raise PodfitError(f"{key}: {file} is not a Hugging Face tokenizer.json: {error}") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    names = [named["content"] if isinstance(named, dict) else named] if named else _USUAL_ENDS
    return tokenizer, next((token for name in names if (token := tokenizer.token_to_id(name)) is not None), None)


def _is_jsonl(file: Path, settings: Settings) -> bool:
    return settings.dataset_type == "jsonl" or file.suffix.lower() in (".jsonl", ".ndjson", ".json")


def _documents(file: Path, settings: Settings) -> Iterator[str]:
    """Each line of a JSONL file, or each paragraph of a text."""
    if _is_jsonl(file, settings):
        (column,) = settings.train_data_columns
        texts = (_field(line, column, f"{file}, line {n}") for n, line in enumerate(_lines(file), 1) if line.strip())
        yield from (text for text in texts if text.strip())
        return
    paragraph, size = [], 0
    for line in itertools.chain(_lines(file), [""]):
        if line.strip():
            paragraph.append(line)
            size += len(line)
        if paragraph and (not line.strip() or size > _PARAGRAPH_CHARACTERS):
            yield "".join(paragraph).removesuffix("\n")
            paragraph, size = [], 0


def _lines(file: Path) -> Iterator[str]:
    try:
        with file.open(encoding="utf-8-sig") as opened:
            while line := opened.readline(MAX_LINE_CHARACTERS):
                if len(line) == MAX_LINE_CHARACTERS:
                    raise PodfitError(f"{file}: a line is longer than the limit of {MAX_LINE_CHARACTERS:,} characters.")
                if "\0" in line:
                    raise UnicodeError("it holds NUL bytes, as UTF-16 and binary files do")
                yield line
    except UnicodeError as error:
        raise PodfitError(f"{file} is not UTF-8 text: {error}. Save it as UTF-8.") from None


def _field(line: str, column: str, where: str) -> str:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise PodfitError(f"{where}: not one JSON value: {getattr(error, 'msg', 'it is nested too deeply')}.") from None
    text = record.get(column) if isinstance(record, dict) else None
    if not isinstance(text, str):
        has = f" It has {', '.join(list(record)[:10])}." if isinstance(record, dict) else ""
        raise PodfitError(f"{where}: no text in the field {column!r}.{has} train_data_columns= names the field.")
    return text.encode(errors="replace").decode()  # an escape may be half a surrogate pair
