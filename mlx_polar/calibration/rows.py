"""Put the rows of the usual kinds of data set in one form: a text, or a chat."""

from typing import Any

FORMS = (
    'an object with "text", "messages", "prompt" and "completion", ShareGPT\'s "conversations", '
    'or Alpaca\'s "instruction" and "output"'
)
_ROLES = {"human": "user", "gpt": "assistant"}


def document(row: Any) -> str | dict:
    """A text, or a chat's `messages` and `tools`. An empty row gives "". A bad one: ValueError."""
    match row:
        case {"prompt": str(prompt), "completion": str(answer)} | {
            "question": str(prompt),
            "answer": str(answer),
        }:
            turns = _exchange(prompt, answer)
        case {"prompt": [*prompt], "completion": [*answer]}:
            turns = [*prompt, *answer]
        case {"messages": [*turns]} | {"conversations": [*turns]}:
            pass
        case {"instruction": str(task), "output": str(answer)}:
            turns = _exchange("\n\n".join(filter(None, [task, row.get("input")])), answer)
        case {"text": str(text)}:
            return text if text.strip() else ""
        case _:
            raise ValueError(f"is not {FORMS}")
    turns = [_turn(turn) for turn in turns]
    spoken = any(turn["content"].strip() or turn.get("tool_calls") for turn in turns)
    return {"messages": turns, "tools": row.get("tools")} if spoken else ""


def _exchange(prompt: str, answer: str) -> list[dict]:
    return [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]


def _turn(turn: Any) -> dict:
    match turn:
        case {"from": str(speaker), "value": str(text)}:
            return {"role": _ROLES.get(speaker, speaker), "content": text}
        case {"role": str(), "content": str(text)}:
            pass
        case {"role": str(), "content": [*parts]}:
            text = "".join(map(_part, parts))
        case {"role": str(), "tool_calls": [_, *_]}:
            text = ""
        case _:
            raise ValueError('has a turn without "role" and "content", or "from" and "value"')
    # Parquet gives every turn every key.
    return {key: value for key, value in turn.items() if value is not None} | {"content": text}


def _part(part: Any) -> str:
    match part:
        case str(text) | {"text": str(text)}:
            return text
        case {"type": str(kind)} if kind != "text":
            return ""
    raise ValueError('has a part of a turn without "text"')
