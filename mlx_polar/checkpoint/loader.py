"""Open a checkpoint of any format as an mlx-lm model."""

import copy
import functools
import importlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten
from mlx_lm.tokenizer_utils import TokenizerWrapper
from mlx_lm.utils import _get_classes, load_adapters, load_config, load_model, load_tokenizer

from .. import formats
from ..errors import PolarError, one_line
from ..machine import on_cpu
from ..options import MODES, check_choice
from ..progress import log
from ..quant.chunks import Tensors
from . import download, source, vision
from .adapter import Adapter
from .translation.guard import ignored_settings
from .translation.tensors import EMBEDDING, HEAD, find, translate

_TIED = "tie_word_embeddings"


def load(
    path_or_hf_repo: str | Path,
    tokenizer_config: dict | None = None,
    model_config: dict | None = None,
    adapter_path: str | None = None,
    lazy: bool = False,
    return_config: bool = False,
    revision: str | None = None,
    trust_remote_code: bool = False,
    *,
    mode: str = "auto",
) -> tuple:
    """`mlx_lm.load` for every format. It runs no code from a Polar checkpoint.

    `mode` says how Polar weights are held: "packed" as in the file, "expanded" to floats, or
    "auto", which follows MLX_POLAR_MODE or else takes the quicker of those that fit.
    """
    check_choice("The mode", mode, MODES)
    source.preview(path_or_hf_repo, revision, trust_remote_code)
    folder = download.locate(path_or_hf_repo, revision)
    model, config = open_model(folder, trust_remote_code, model_config)
    if not model_config:
        warn_ignored(str(path_or_hf_repo), check_settings(folder, model))
    tokenizer = open_tokenizer(folder, trust_remote_code, tokenizer_config)
    format = formats.stored_in(config)
    format.verify(folder, config)
    format.prepare(model, mode, adapted=adapter_path is not None)
    if not lazy:
        mx.eval(model.parameters())
    if adapter_path is not None:
        model = load_adapters(model, adapter_path)
        model.eval()
    return (model, tokenizer, config) if return_config else (model, tokenizer)


def open_model(
    folder: Path,
    trust_remote_code: bool = False,
    model_config: dict | None = None,
    translated: bool = True,
    towers: bool = False,
    adapter: Adapter | None = None,
) -> tuple[nn.Module, dict]:
    """A fresh lazy model, with any Polar layers packed, and a config that agrees with it.

    As in transformers, a shipped head is used unless the config ties it and it equals the
    embedding. Only that comparison reads weights, once in a process. Unless `translated`, the
    config is taken as stock mlx-lm takes it. With `towers` the model is mlx-vlm's.
    """
    stated = source.read_config(folder, trust_remote_code, translated) | (model_config or {})
    tensors = source.tensors(folder)
    floats = source.check_quantization(folder, stated, {k: v[1] for k, v in tensors.items()})
    config = stated | ({"quantization": None, "quantization_config": None} if floats else {})
    head, embedding = (
        find(HEAD, [*tensors, *(adapter.names if adapter and adapter.peft else [])]),
        find(EMBEDDING, tensors),
    )

    def head_differs() -> bool:
        names = [f"{head}.weight", f"{embedding}.weight"]
        if not all(name in tensors for name in names):
            return True
        files = [tensors[name][0].absolute() for name in names]
        return not _equal(*zip(names, files, (f.stat().st_mtime_ns for f in files), strict=True))

    declared = (config | (config.get("text_config") or {})).get(_TIED)
    config = _with_tie(config, head is None or (bool(declared) and not head_differs()))
    if adapter and adapter.peft and not floats:
        raise PolarError("A PEFT adapter needs the unquantized model that it was trained on.")

    def read_weights() -> Tensors:
        weights = source.read_weights(folder, stated)
        return adapter.fuse_tensors(weights) if adapter else weights

    own_file = {"model_file": None} if formats.stored_in(config).model_file else {}
    if not towers and not source.has_text_model(config):
        raise PolarError(f"Only mlx-vlm has the type {config['model_type']!r}, with its tower.")

    @on_cpu
    def build() -> tuple[nn.Module, dict]:
        if towers and not translated:
            return vision.load_stock(folder), config
        if towers:
            return vision.load_translated(folder, config, read_weights()), config
        return load_model(
            folder,
            lazy=True,
            model_config=copy.deepcopy(config | own_file),  # Some models edit theirs.
            get_model_classes=lambda config: _classes(folder, stated, read_weights),
            trust_remote_code=trust_remote_code,
        )

    try:
        if towers:
            importlib.import_module("mlx_vlm")  # It will generate on the device of this moment.
        model, loaded = build()
    except PolarError:
        raise
    except (ValueError, KeyError, TypeError, RuntimeError, AttributeError, ImportError) as error:
        raise _mismatch(folder, error) from error

    parameters = dict(tree_flatten(model.parameters()))
    mx.eval([x for name, x in tree_flatten(model) if name not in parameters])  # Rotary tables.
    tied = find(HEAD, parameters) is None
    if tied and head and head_differs():
        raise PolarError(
            f"{folder} has its own {head}, but MLX's {config['model_type']} always uses the "
            "embedding as its head, so it would compute something else."
        )
    packed = {key: loaded[key] for key in ("quantization", "quantization_config") if key in loaded}
    config = {key: x for key, x in (config | packed).items() if x or key not in packed}
    return model, _with_tie(config, tied)


def check_settings(folder: Path, model: nn.Module, strict: bool = True) -> list[str]:
    """What the model leaves out of a folder's settings. If `strict`, a wrong one is refused."""
    return ignored_settings(model, load_config(folder), strict)


def warn_ignored(name: str, ignored: list[str], towers: bool = False) -> None:
    if ignored:
        library = "mlx-vlm" if towers else "mlx-lm"
        log.warning(f"Unlike transformers, {library} runs {name} without {'; '.join(ignored)}.")


def open_tokenizer(
    folder: Path, trust_remote_code: bool = False, tokenizer_config: dict | None = None
) -> TokenizerWrapper:
    """The tokenizer, with every end-of-sequence id that the checkpoint names."""
    config = source.read_config(folder, trust_remote_code)
    eos = config.get("eos_token_id", (config.get("text_config") or {}).get("eos_token_id"))
    # Left unset, trust_remote_code makes transformers ask on the terminal.
    options = {"trust_remote_code": trust_remote_code, **(tokenizer_config or {})}
    try:
        tokenizer = load_tokenizer(folder, options, eos_token_ids=eos)
    except Exception as error:  # The tokenizers library raises plain Exception.
        settings = folder / "tokenizer_config.json"
        own_code = settings.is_file() and b'"auto_map"' in settings.read_bytes()
        if own_code and not options["trust_remote_code"]:
            raise PolarError(
                f"The tokenizer of {folder} runs its own code. Read it, then pass "
                "--trust-remote-code."
            ) from error
        raise PolarError(
            f"The tokenizer of {folder} is missing or damaged: {one_line(error)}."
        ) from error
    # Without its files, transformers builds a tokenizer of special tokens alone.
    if tokenizer.vocab_size <= len(tokenizer.all_special_ids):
        raise PolarError(f"The tokenizer of {folder} is missing or damaged: it has no vocabulary.")
    return tokenizer


def model_file_classes(model_file: str) -> tuple[type, type]:
    """`Model` and `ModelArgs` for stock mlx-lm, on behalf of a Polar checkpoint's model file."""
    folder = Path(model_file).parent
    config = source.read_config(folder)
    source.tensors(folder)
    formats.stored_in(config).verify(folder, config)
    model_class, args_class = _classes(
        folder, config, lambda: source.read_weights(folder, config), "auto"
    )

    class ModelArgs:
        @staticmethod
        def from_dict(given: dict) -> Any:
            """The translated settings, under those that the caller changed."""
            stated = load_config(folder)
            return args_class.from_dict(
                config | {k: v for k, v in given.items() if v != stated.get(k)}
            )

    return model_class, ModelArgs


def _classes(
    folder: Path, config: dict, read_weights: Callable[[], Tensors], mode: str | None = None
) -> tuple[type, Any]:
    """mlx-lm's classes, with hooks for `load_model` that are gone once the weights are in."""
    stock, args_class = _get_classes(config)
    format, layers = formats.stored_in(config), set()

    class Model(stock):  # type: ignore[misc, valid-type]
        def __init__(self, args: Any) -> None:
            super().__init__(args)
            layers.update(format.install(self, config))

        def sanitize(self, weights: dict) -> dict:
            weights = read_weights()
            # Some architectures rescale any weight that has no `scales`, which would ruin codes.
            codes = {name: w for name, w in weights.items() if name.rpartition(".")[0] in layers}
            own = super().sanitize if hasattr(stock, "sanitize") else dict
            return translate(weights, self, config, own) | codes

        def load_weights(self, weights: list, strict: bool = True) -> nn.Module:
            self.__class__ = stock
            try:
                self.load_weights(weights, strict)
            except ValueError as error:
                raise _mismatch(folder, error) from error
            format.accept(self, config)
            if mode:
                format.prepare(self, mode)
            return self

    return Model, args_class


def _mismatch(folder: Path, error: Exception) -> PolarError:
    detail = f"{error} is missing" if isinstance(error, KeyError) else one_line(error)
    return PolarError(f"The tensors and config.json of {folder} do not make a model: {detail}.")


@functools.cache
def _equal(*tensors: tuple[str, Path, int]) -> bool:
    """Compare two tensors, each given as its name, its file and that file's time."""
    first, second = (mx.load(file)[name] for name, file, _ in tensors)
    return bool(mx.array_equal(first, second, stream=mx.cpu))


def _with_tie(config: dict, tied: bool) -> dict:
    text = config.get("text_config")
    return config | {_TIED: tied} | ({"text_config": text | {_TIED: tied}} if text else {})
