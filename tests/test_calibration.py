import gzip
import json
import shutil
import tracemalloc

import mlx.core as mx
import mlx_lm
import numpy as np
import pyarrow.parquet
import pytest
from mlx_lm.tuner import datasets
from polar_fixtures import edit_weights
from support import QUICK, log_softmax, prose, stock_kl, stock_logits

import mlx_polar
from mlx_polar import PolarError
from mlx_polar.calibration import sampler
from mlx_polar.calibration.corpus import Corpus
from mlx_polar.checkpoint.checkpoint import Checkpoint
from mlx_polar.measure.texts import Text, windows

LINES = prose(40).splitlines()
CHAT = [{"role": "user", "content": "Hi\u2028there"}, {"role": "assistant", "content": "Héllo"}]
ROWS = {
    "text": [{"text": line} for line in LINES],
    "messages": [{"messages": CHAT}] * 20,
    "prompt": [{"prompt": line, "completion": "Yes."} for line in LINES],
}
SAVED = {
    "byte-order mark": lambda text: "\ufeff" + text,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "blank lines at the ends": lambda text: "\n \n" + text + "\n\n",
    "no last line end": lambda text: text[:-1],
}


@pytest.fixture(scope="module")
def tokenizer(llama):
    return mlx_lm.load(str(llama))[1]


def json_lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def read(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return Corpus(folder / name, "train")


@pytest.mark.parametrize("form", ROWS)
def test_json_lines_are_read_as_mlx_lm_reads_them(form, tokenizer, tmp_path):
    stock = datasets.create_dataset(ROWS[form], tokenizer, None)
    expected = [token for row in ROWS[form] for token in stock.process(row)[0]]
    assert read(tmp_path, "rows.txt", json_lines(ROWS[form])).tokens(tokenizer).tolist() == expected


PAIRS = [(line, line.upper()) for line in LINES]
KINDS = {
    "ShareGPT": lambda q, a: {
        "conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}]
    },
    "Alpaca": lambda q, a: {"instruction": q, "input": "", "output": a},
    "parts": lambda q, a: {
        "messages": [
            {"role": role, "content": [{"type": "text", "text": text}]}
            for role, text in [("user", q), ("assistant", a)]
        ]
    },
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("container", ["folder", "array", "parquet"])
def test_data_sets_as_people_have_them(kind, container, tokenizer, tmp_path):
    rows = [KINDS[kind](*pair) for pair in PAIRS]
    if container == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path := tmp_path / "a.parquet")
    elif container == "array":
        (path := tmp_path / "a.json").write_text(json.dumps(rows, indent=2), "utf-8-sig")
    else:
        (tmp_path / "valid.jsonl").write_text("{}")
        ((path := tmp_path) / "train.jsonl").write_text(json_lines(rows), "utf-8")
    expected = "".join(f"<s>user: {q}</s>assistant: {a}</s>" for q, a in PAIRS)
    assert tokenizer.decode(Corpus(path, "train").tokens(tokenizer).tolist()) == expected


def test_a_lone_surrogate_and_a_few_empty_rows_are_passed_over(tokenizer, tmp_path):
    corpus = read(tmp_path, "a.jsonl", '{"text": "a\\ud83d"}\n{"text": ""}\n{"text": "b"}')
    assert tokenizer.decode(corpus.tokens(tokenizer).tolist()) == "<s>a\ufffd</s><s>b</s>"


@pytest.mark.parametrize("form", ["text", "one line", "rows"])
def test_memory_follows_the_tokens_and_not_the_file(form, llama, tokenizer, tmp_path):
    text = json_lines(ROWS["text"]) if form == "rows" else prose(40)
    (file := tmp_path / "big").write_text(text.replace("\n", "\n "[form == "one line"]) * 4000)
    model = Checkpoint(llama)
    assert model.tokenizer
    tracemalloc.start()
    samples = Corpus(file, "train").samples(tokenizer, 4, 64, 0)
    cut = windows(Text.open(file), [model], 64, None, 2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (samples.shape, cut.tokens.shape) == ((4, 64), (2, 64))
    assert peak < file.stat().st_size / 4


STRICT = (
    "{% for m in messages %}{% if m.content is string %}{{ raise_exception('parts') }}{% endif %}"
    "{{ m.content[0].text }}{% endfor %}"
)


@pytest.mark.parametrize("template", [STRICT, "{{ raise_exception('never') }}"])
def test_a_template_that_refuses_our_openings_does_not_stop_the_work(template, llama, tmp_path):
    source = shutil.copytree(llama, tmp_path / "source")
    (source / "chat_template.jinja").write_text(template)
    assert mlx_polar.convert(source, tmp_path / "out", **QUICK)["calibrated"]


@pytest.mark.parametrize("every_turn", [False, True])
def test_a_bos_that_only_the_template_adds_starts_every_window(every_turn, llama, tmp_path):
    source = shutil.copytree(llama, tmp_path / "source")
    core = json.loads((source / "tokenizer.json").read_text("utf-8")) | {"post_processor": None}
    (source / "tokenizer.json").write_text(json.dumps(core))
    if every_turn:
        (source / "chat_template.jinja").write_text("{% for m in messages %}<s>x{% endfor %}")
    model = Checkpoint(source)
    (file := tmp_path / "text").write_text(prose(40), "utf-8")
    every = [
        windows(Text.open(file), [model], 64, None, 4).tokens,
        Corpus(file, "train").samples(model.tokenizer, 4, 64, 0),
        sampler.write(model, (4, 8), 0, mx.bfloat16),
    ]
    assert [(np.array(rows)[:, 0] == 256).all() for rows in every] == [not every_turn] * 3


def test_short_rows_are_packed_without_padding(tokenizer, tmp_path):
    samples = read(tmp_path, "a.jsonl", json_lines(ROWS["text"])).samples(tokenizer, 4, 200, 0)
    assert samples.shape == (4, 200) and (samples[:, 0] == tokenizer.bos_token_id).all()
    ends = samples == tokenizer.eos_token_id
    assert ends.sum(1).min() >= 2 and not (ends[:, 1:] & ends[:, :-1]).any()


@pytest.mark.parametrize("change", SAVED)
@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
def test_a_file_as_people_save_it_reads_the_same(name, change, tokenizer, tmp_path):
    text = prose(40) if name == "a.txt" else json_lines(ROWS["text"])
    clean, saved = read(tmp_path, name, text), read(tmp_path, name, SAVED[change](text))
    if name == "a.jsonl" or "line" not in change:  # In plain text, blank lines are tokens to score.
        np.testing.assert_array_equal(saved.tokens(tokenizer), clean.tokens(tokenizer))
    np.testing.assert_array_equal(*(c.samples(tokenizer, 4, 64, 0) for c in (clean, saved)))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", " \n\n", "a.txt is empty"),
        ("a.txt", b"one\ntwo\ncaf\xe9\n", "a.txt, line 3, is not UTF-8"),
        ("a.txt", "text".encode("utf-16"), "a.txt, line 1, is not UTF-8"),
        ("a.txt", b"one\n\0\0\1", "a.txt, line 2, is binary"),
        ("a.jsonl", '{"text": "a"}\n\n{"text": \n', "a.jsonl, line 3, is not valid JSON"),
        ("a.txt", '{"text": "a"}\n{"txt": "b"}\n', "a.txt, line 2, is not an object"),
        ("a.jsonl", '{"messages": ["hi"]}\n', "a.jsonl, line 1, has a turn"),
        (
            "a.jsonl",
            '{"messages": [{"role": "user", "body": "hi"}]}',
            "a.jsonl, line 1, has a turn",
        ),
        ("a.jsonl", '\n{"text": " "}\n{"messages": []}\n', "a.jsonl, line 2, is empty"),
        ("a.json", '[{"text": "a"}, {"text": ]', "a.json, row 2, is not valid JSON"),
        ("a.txt", "%PDF-1.4 and so on", "not plain text: it is a PDF"),
        ("a.txt", "{\\rtf1\\ansi Hello}", "not plain text: it is RTF"),
        ("a.jsonl", gzip.compress(b"{}"), "not plain text: it is compressed"),
        ("a.txt", "version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("a.parquet", "PAR1 and no more", "Cannot read .*a.parquet"),
        ("a.jsonl", '{"text": null}\n', "a.jsonl, line 1, is not an object"),
        ("a.txt", "tiny", "a.txt has only"),
    ],
)
def test_a_bad_file_is_refused_with_its_name_and_line(name, content, message, tokenizer, tmp_path):
    with pytest.raises(PolarError, match=message):
        read(tmp_path, name, content).samples(tokenizer, 4, 64, 0)


@pytest.mark.parametrize("text", ["a" * 5000, "to be or not " * 400, LINES[0]], ids=len)
def test_poor_text_and_dead_channels_are_no_worse_than_plain_rounding(text, llama, tmp_path):
    source = shutil.copytree(llama, tmp_path / "source")
    name = "model.layers.0.input_layernorm.weight"
    edit_weights(source, lambda w: w.update({name: w[name] * (mx.arange(128) % 9 > 0)}))
    (tmp_path / "text").write_text(text, "utf-8")
    mlx_polar.convert(source, tmp_path / "rtn", method="rtn")
    for rotate in (True, False):
        out = tmp_path / str(rotate)
        mlx_polar.convert(source, out, calibration=tmp_path / "text", rotate=rotate, **QUICK)
        assert stock_kl(source, out) < stock_kl(source, tmp_path / "rtn")


def test_the_model_samples_from_its_own_distribution(llama):
    tokens = sampler.write(Checkpoint(llama), (32, 128), 0, mx.bfloat16)
    log_p = log_softmax(stock_logits(llama, tokens))[:, 90:-1]
    surprise = -np.take_along_axis(log_p, tokens[:, 91:, None], -1).mean()
    assert surprise == pytest.approx(-(np.exp(log_p) * log_p).sum(-1).mean(), rel=0.12)
    assert len({row.tobytes() for row in tokens[:, :16]}) > 24


@pytest.mark.parametrize(("room", "writer"), [(500_000, "4-bit copy"), (1000, "writes the text")])
def test_a_model_larger_than_memory_still_gets_text(
    room, writer, llama, tmp_path, monkeypatch, caplog
):
    caplog.set_level("INFO", "mlx_polar")
    rooms = {"source": room, "stand-in": 10**9}
    source, stand_in = (shutil.copytree(llama, tmp_path / name) for name in rooms)
    choose = sampler.choose

    def choose_in_less_memory(checkpoint):
        monkeypatch.setattr(sampler, "memory_limit", lambda: rooms[checkpoint.folder.name])
        return choose(checkpoint)

    monkeypatch.setattr(sampler, "choose", choose_in_less_memory)
    monkeypatch.setattr(sampler, "STAND_IN", str(stand_in))
    assert mlx_polar.convert(source, tmp_path / "out", **QUICK)["kl"] < 0.2
    assert writer in caplog.text
