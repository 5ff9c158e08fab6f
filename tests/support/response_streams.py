"""Read the answers of /v1/responses, and hold them to the types of OpenAI's own client."""

import copy
import re

from live_server import strict_json
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

RESPONSES = "/v1/responses"
_EVENT = TypeAdapter(ResponseStreamEvent)


def checked(response):
    Response.model_validate(response, strict=True)
    return response


def events_of(text):
    assert re.fullmatch(r"(event: [\w.]+\ndata: [^\n]+\n\n)+", text), text[:1000]
    events = []
    for kind, data in re.findall(r"event: (.+)\ndata: (.+)", text):
        events.append(strict_json(data))
        assert events[-1]["type"] == kind
    return check_events(events)


def check_events(events):
    for number, event in enumerate(events):
        _EVENT.validate_python(event, strict=True)
        assert event["sequence_number"] == number
    assert [event["type"] for event in events[:2]] == ["response.created", "response.in_progress"]
    return events


def joined(events):
    """The last event's response, once the deltas have been seen to add up to its items."""
    items, item = [], None
    for event in copy.deepcopy(events[2:-1]):
        kind = event["type"].removeprefix("response.")
        assert event["output_index"] == len(items)
        assert (item is None) == (kind == "output_item.added"), "items overlap"
        assert "item_id" not in event or event["item_id"] == item["id"]
        match kind:
            case "output_item.added":
                item = event["item"]
                assert item["status"] == "in_progress"
            case "content_part.added":
                item["content"].append(event["part"])
            case "output_text.delta" | "reasoning_text.delta":
                item["content"][0]["text"] += event["delta"]
                item["content"][0].get("logprobs", []).extend(event.get("logprobs", []))
            case "function_call_arguments.delta":
                item["arguments"] += event["delta"]
            case "output_text.done" | "reasoning_text.done":
                assert event["text"] == item["content"][0]["text"]
                assert event.get("logprobs") == item["content"][0].get("logprobs")
            case "function_call_arguments.done":
                assert event["arguments"] == item["arguments"]
            case "content_part.done":
                assert [event["part"]] == item["content"]
            case _:
                assert kind == "output_item.done"
                late = {
                    x: event["item"][x]
                    for x in ("status", "encrypted_content")
                    if x in event["item"]
                }
                assert event["item"] == item | late
                items.append(event["item"])
                item = None
    response = events[-1]["response"]
    assert (item, response["output"]) == (None, items)
    assert events[-1]["type"] == f"response.{response['status']}"
    return response


def timeless(response):
    """Less what depends on when it was asked: its id, its time and what the cache then held."""
    rest = {name: value for name, value in response.items() if name not in ("id", "created_at")}
    return rest | {"usage": response["usage"] | {"input_tokens_details": None}}
