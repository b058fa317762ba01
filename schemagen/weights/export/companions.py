"""Finds the files beside published weights that a loader needs, such as config and tokenizer.

A model's folder may also hold keys and training data, so only known files are copied.
"""

import fnmatch
import os
import posixpath
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from schemagen.errors import UsageError, did_you_mean
from schemagen.fields import MAX_BYTES, parse_json
from schemagen.storage.files import Directory, StoragePath, locate
from schemagen.weights.published import hub, names

_MODULES = "modules.json"  # Sentence Transformers' list of the parts of a model.
SETTINGS = (
    names.CONFIG,
    "config_sentence_transformers.json",
    "feature_extractor_config.json",
    "generation_config.json",
    "open_clip_config.json",
    "*processor_config.json",
    "quantize_config.json",
    "sentence_*_config.json",
    "tokenizer_config.json",
)
_TOKENIZER = (
    "*.spm",
    "*.tiktoken",
    "*piece*.model",
    "*tokenizer*.model",
    "*vocab.json",
    "added_tokens.json",
    "bpe.codes",
    "chat_template.jinja",
    "chat_template.json",
    "dict.txt",
    "merges.txt",
    "normalizer.json",
    "special_tokens_map.json",
    "spm*.model",
    "tekken.json",
    "tokenizer.json",
    "tokenizer.model*",
    "vocab-*.json",
    "vocab.bpe",
    "vocab.model",
    "vocab.txt",
)
_NEEDED = (*SETTINGS, *_TOKENIZER, _MODULES)
_TERMS = ("COPYING*", "LICEN[CS]E*", "MODEL_LICENSE*", "NOTICE*", "README.md", "USE_POLICY*")
_TEMPLATES = "additional_chat_templates"
_WEIGHTS_OF_A_MODULE = (names.SINGLE, "pytorch_model.bin")
# The original's weights, in any format. Nobody expects them in an export, so `left` omits them.
_WEIGHTS = (
    "*.safetensors",
    "*.index.json",
    "*.index.*.json",
    "*model*.bin",
    "*.h5",
    "*.msgpack",
    "*.onnx*",
    "*.gguf",
    "*.ot",
    "*.tflite",
    "*.mlmodel",
    "coreml",
    "onnx",
    "openvino*",
)
_HIDDEN = ".*"
_RELATIVE_IMPORT = re.compile(r"^\s*from\s+\.([\w.]*)\s+import\s+\(?([\w,\s]+)", re.MULTILINE)


class Companions:
    """The files that an export copies from beside the original weights."""

    def __init__(self, source: Directory, folder: StoragePath, also: Sequence[str]) -> None:
        """Finds the files, but copies none. `folder` is where the weights of `source` lie."""
        self._source = source
        self.folder = folder
        self._fetch([*_NEEDED, *_TERMS, "*.py"])
        self._entries = folder.list() or {}
        # A single file of weights may lie in any project, whose README is not the model's.
        is_one_file = names.is_weight_file(str(source))
        self._is_models_folder = names.CONFIG in self._entries or not is_one_file
        patterns = (*_NEEDED, *_TERMS) if self._is_models_folder else _NEEDED
        self.files = self._files_in("", patterns)  # By their names in the export.
        for subfolder in self._subfolders():
            self._fetch([f"{subfolder}/*"])
            wanted = (*_NEEDED, *_WEIGHTS_OF_A_MODULE, "*.jinja")
            self.files |= self._files_in(subfolder, wanted)
        self._add_code()
        for name in also:
            self.files |= self._named(name)

    def left(self) -> list[str]:
        """Returns the names in the folder that are not copied, except weights and hidden files."""
        if not self._is_models_folder:
            return []
        copied = {name.partition("/")[0] for name in self.files}
        left = []
        for name, is_folder in sorted(self._entries.items()):
            if name not in copied and not matches(name, [*_WEIGHTS, _HIDDEN]):
                left.append(f"{name}/" if is_folder else name)
        return left

    def _fetch(self, patterns: Sequence[str]) -> None:
        if hub.is_on_hub(self._source):
            hub.download_files(self._source, patterns)

    def _files_in(self, subfolder: str, patterns: Sequence[str]) -> dict[str, StoragePath]:
        found = {}
        for name, is_folder in sorted(((self.folder / subfolder).list() or {}).items()):
            if not is_folder and matches(name, patterns):
                found[posixpath.join(subfolder, name)] = self.folder / subfolder / name
        return found

    def _subfolders(self) -> list[str]:
        subfolders = [_TEMPLATES]
        for module in self._modules():
            path = posixpath.normpath(str(module.get("path") or "."))
            if _leaves_the_folder(path):
                raise UsageError(f"{self.folder / _MODULES} names {path!r}, which is not in it.")
            if path != ".":
                subfolders.append(path)
        return subfolders

    def _modules(self) -> list[dict[str, Any]]:
        modules = self._parsed(_MODULES)
        if not isinstance(modules, list):
            return []
        return [each for each in modules if isinstance(each, dict)]

    def _parsed(self, name: str) -> Any:
        """Returns the JSON in a file, or None if the file is missing or malformed."""
        try:
            return parse_json(self.files[name].require(MAX_BYTES + 1))
        except (KeyError, ValueError):
            return None

    def _add_code(self) -> None:
        """Adds the modules that the configs name for `trust_remote_code`, and their imports."""
        classes = [str(module.get("type")) for module in self._modules()]
        for name in self._files_in("", SETTINGS):
            classes += _auto_classes(self._parsed(name))
        pending = [name.rpartition(".")[0].replace(".", "/") for name in classes]
        while pending:
            name = pending.pop() + ".py"
            if name in self.files or _leaves_the_folder(name):
                continue
            code = (self.folder / name).read(MAX_BYTES)
            if code is not None:
                self.files[name] = self.folder / name
                pending += _imported_by(name, code.decode(errors="replace"))

    def _named(self, given: str) -> dict[str, StoragePath]:
        """Returns the files that one item of `also` names, by their names in the export.

        The path is tried relative to the weights first, and then to the working directory.
        """
        name = posixpath.normpath(given)
        if os.path.isabs(name) and name.startswith(f"{self.folder}/"):
            name = name.removeprefix(f"{self.folder}/")
        place = self.folder / name
        if not _leaves_the_folder(name) and hub.is_on_hub(self._source):
            self._fetch([hub.literal(name), f"{hub.literal(name)}/*"])
        if _leaves_the_folder(name) or not place.walk():
            place = locate(given)
            name = place.name
        inner = place.walk()
        if not inner:
            hint = did_you_mean(given, self._entries) or "."
            raise UsageError(f"`also` names {given!r}, which {self._source} does not hold{hint}")
        if name == "." or (names.is_weight_file(name) and "/" not in name):
            raise UsageError(
                f"`also` names {given!r}, so a loader would find the original weights."
            )
        return {posixpath.join(name, file).rstrip("/"): place / file for file in inner}


def _leaves_the_folder(path: str) -> bool:
    return path.startswith("/") or ".." in path.split("/")


def _auto_classes(config: Any) -> Iterator[str]:
    """Yields each `module.Class` in an `auto_map`, including those of nested configs."""
    if not isinstance(config, dict):
        return
    auto_map = config.get("auto_map") or ()
    for named in auto_map.values() if isinstance(auto_map, dict) else [auto_map]:
        yield from map(str, named if isinstance(named, list) else [named])
    for part in config.values():
        yield from _auto_classes(part)


def _imported_by(file: str, code: str) -> Iterator[str]:
    """Yields the modules that code imports relatively, as in `from .rope import apply`."""
    for module, imported in _RELATIVE_IMPORT.findall(code):
        for name in [module] if module else re.findall(r"\w+", imported):
            yield posixpath.join(posixpath.dirname(file), name.replace(".", "/"))


def matches(name: str, patterns: Iterable[str]) -> bool:
    """Returns whether a file name matches any of the glob patterns, ignoring case."""
    return any(fnmatch.fnmatchcase(name.lower(), pattern.lower()) for pattern in patterns)
