"""The files that make up a robot: an MJCF file, those that it includes, and their meshes and textures."""

import itertools
import os
from html.parser import HTMLParser
from pathlib import Path

from hotlap.errors import ConfigError

MAX_XML_BYTES = 64 << 20
_FOLDER_ATTRIBUTES = ("assetdir", "meshdir", "texturedir")


def read_xml(path: Path) -> bytes:
    try:
        if not path.is_file():
            raise ConfigError(f"env.model: there is no file at {path}.")
        with path.open("rb") as file:
            content = file.read(MAX_XML_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"env.model: can't read {path}: {error.strerror}.") from None
    if len(content) > MAX_XML_BYTES:
        raise ConfigError(f"env.model: {path} is larger than {MAX_XML_BYTES >> 20} MiB, the limit for an MJCF file.")
    return content


class _References(HTMLParser):
    """The names of files in one document.

    MuJoCo reads files that a strict XML parser refuses, such as those with `--` in a comment, and so does this parser.
    """

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.includes: list[str] = []
        self.models: list[str] = []
        self.assets: list[str] = []
        self.folders: list[str] = []
        self.feed(read_xml(path).decode(errors="surrogateescape"))

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        for name, value in attrs:
            if value and name.startswith("file"):  # A cube texture has fileup, filedown and so on.
                {"include": self.includes, "model": self.models}.get(tag, self.assets).append(value)
            elif value and name in _FOLDER_ATTRIBUTES:
                self.folders.append(value)


def robot_files(path: Path) -> list[Path]:
    """Return `path`, and then every file that MuJoCo may read through it.

    MuJoCo looks for a name beside the model, in the model's asset folders and beside the including file, and all that
    exist there are listed. Its own `mju_getXMLDependencies` misses some, and crashes on a file that includes itself.
    """
    files, models = {path: None}, [path]
    for model in models:  # These lists grow as they are walked.
        documents, parsed = [model], []
        for document in documents:
            parsed.append(references := _References(document))
            for names, queue in ((references.includes, documents), (references.models, models)):
                queue += [file for file in _existing((model, document), [""], names) if file not in queue]
        folders = ["", *dict.fromkeys(folder for references in parsed for folder in references.folders)]
        files |= dict.fromkeys(documents)
        for document, references in zip(documents, parsed, strict=True):
            files |= dict.fromkeys(_existing((model, document), folders, references.assets))
    return list(files)


def _existing(beside: tuple[Path, Path], folders: list[str], names: list[str]) -> list[Path]:
    """Return the files that exist under these names, in any of the folders beside either of two files."""
    paths = []
    for file, folder, name in itertools.product(beside, folders, names):
        folder, name = folder.replace("\\", "/"), name.replace("\\", "/")
        # With the compiler's `strippath`, only the last part of a name counts.
        whole, stripped = (Path(os.path.normpath(file.parent / folder / each)) for each in (name, Path(name).name))
        paths.append(whole if whole.is_file() else stripped)
    return [path for path in dict.fromkeys(paths) if path.is_file()]
