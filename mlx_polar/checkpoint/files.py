"""The source's own files that the output needs. It may be published, so nothing else is copied."""

import json
import re
import shutil
from pathlib import Path
from typing import Any

from transformers.dynamic_module_utils import get_relative_import_files

from .checkpoint import Checkpoint

_TOKENIZER = [
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "tekken.json", "vocab.json"),
    *("merges.txt", "special_tokens_map.json", "added_tokens.json", "generation_config.json"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
]
_PROCESSOR = ["preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"]
_LICENCE = re.compile(
    r"(licen[cs]e|notice|use_policy)([-_.](model|code|weights|apache|mit))?(\.(txt|md|rst))?", re.I
)


def copy_files(folder: Path, source: Checkpoint) -> None:
    """The tokenizer, its templates, the licence, and the code that they or the model name."""
    home = source.folder
    names = [*_TOKENIZER, *_PROCESSOR * source.towers, *source.tokenizer.vocab_files_names.values()]
    files = {file for name in names for file in home.glob(name)}
    files |= {file for file in home.iterdir() if _LICENCE.fullmatch(file.name)}
    for file in filter(Path.is_file, files | _code(source)):
        (copy := folder / file.relative_to(home)).parent.mkdir(exist_ok=True)
        shutil.copyfile(file, copy)
        if file.name.endswith("_config.json"):
            settings = json.loads(file.read_bytes())
            if (clean := without_paths(settings)) != settings:
                copy.write_text(json.dumps(clean, indent=2))


def without_paths(settings: Any) -> Any:
    """transformers notes where it loaded a model from, which may be in the user's home."""
    if not isinstance(settings, dict):
        return settings
    return {
        key: without_paths(value)
        for key, value in settings.items()
        if not (re.search("_(path|file|dir)$", key) and re.search(r"[/\\]", str(value)))
    }


def _code(source: Checkpoint) -> set[Path]:
    if not source.trust_remote_code:
        return set()
    config = source.format.undescribe(source.config)
    maps = [config, *(json.loads(f.read_bytes()) for f in source.folder.glob("*_config.json"))]
    classes = re.findall(r'"(\w+)\.\w+"', json.dumps([m.get("auto_map") for m in maps]))
    names = [*(f"{module}.py" for module in classes), config.get("model_file") or ""]
    files = {file for name in names if (file := source.folder / name).is_file()}
    return files | {Path(used) for file in files for used in get_relative_import_files(file)}
