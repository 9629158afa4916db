"""Images, and media that no model reads, in every dialect."""

import base64

import pytest

from evenstream.errors import BadRequest
from evenstream.v1 import inference_pb2 as pb

DATA = bytes(range(245, 256)) * 10
DIGITS = base64.b64encode(DATA).decode()
URL = f"data:image/png;base64,{DIGITS}"
CHAT, RESPONSES, MESSAGES, OLLAMA = "/v1/chat/completions", "/v1/responses", "/v1/messages", "/api/chat"
FIELDS = {
    CHAT: "messages[1].content[0].image_url",
    RESPONSES: "input[0].content[0].image_url",
    MESSAGES: "messages[0].content[0].source.data",
    OLLAMA: "messages[1].images[0]",
    "/api/generate": "images[0]",
}


def body_with(path, image, role="user"):
    """A system message, then the image and a text, from a user or a tool."""
    system, text = {"role": "system", "content": "Hi"}, {"type": "text", "text": "What?"}
    if path == CHAT:
        return {
            "messages": [system, {"role": role, "content": [{"type": "image_url", "image_url": {"url": image}}, text]}]
        }
    if path == RESPONSES:
        parts = [{"type": "input_image", "image_url": image}, text]
        item = {"role": role, "content": parts} if role == "user" else {"type": "function_call_output", "output": parts}
        return {"instructions": "Hi", "input": [item]}
    if path == MESSAGES:
        blocks = [{"type": "image", "source": {"type": "base64", "data": image}}, text]
        content = blocks if role == "user" else [{"type": "tool_result", "tool_use_id": "a", "content": blocks}]
        return {"system": "Hi", "messages": [{"role": "user", "content": content}]}
    if path == OLLAMA:
        return {"messages": [system, {"role": role, "content": "What?", "images": [image]}]}
    return {"system": "Hi", "prompt": "What?", "images": [image]}


def last_message(gateway, path, body):
    response = gateway.post(path, body)
    assert response.status_code == 200, response.text
    return gateway.backend.calls[-1].request.messages[-1]


def message_of(response):
    assert response.status_code == 400
    error = response.json()["error"]
    return error if isinstance(error, str) else error["message"]


@pytest.mark.parametrize(
    ("path", "role"), [*((one, "user") for one in FIELDS), *((one, "tool") for one in [*FIELDS][:4])]
)
def test_an_image_keeps_its_place_among_the_text(gateway, path, role):
    message = last_message(gateway, path, body_with(path, URL, role))
    assert (message.role, message.content) == (role, "")
    assert list(message.parts) == [pb.Part(image={"data": DATA}), pb.Part(text="What?")]


@pytest.mark.parametrize(
    "digits", [DIGITS, DIGITS.rstrip("="), base64.encodebytes(DATA).decode(), base64.urlsafe_b64encode(DATA).decode()]
)
def test_base64_as_tools_write_it(gateway, digits):
    assert last_message(gateway, OLLAMA, body_with(OLLAMA, digits)).parts[0].image.data == DATA


def test_low_detail_and_neighbouring_texts(gateway):
    images = [
        {"type": "image_url", "image_url": {"url": URL, "detail": "low"}},
        {"type": "image_url", "image_url": URL},
    ]
    parts = last_message(gateway, CHAT, {"messages": [{"role": "user", "content": ["a", "b", *images, "c"]}]}).parts
    assert [part.text or part.image.low_detail for part in parts] == ["a", "\nb", True, False, "c"]


@pytest.mark.parametrize("path", FIELDS)
@pytest.mark.parametrize("image", ["https://example.invalid/cat.png", "cat.png", "data:image/png;base64,%%"])
def test_what_is_not_inline_data_is_refused_with_the_way_to_send_it(gateway, path, image):
    message = message_of(gateway.post(path, body_with(path, image)))
    assert (message.split()[0], "base64" in message, gateway.backend.calls) == (FIELDS[path], True, [])


@pytest.mark.parametrize("path", FIELDS)
def test_the_backends_refusal_names_the_callers_image(gateway, path):
    field = "messages[1].parts[0].image"
    gateway.backend.scripts = [[BadRequest(f"{field} is cut short.", field=field)]]
    assert message_of(gateway.post(path, body_with(path, URL))) == f"{FIELDS[path]} is cut short."


@pytest.mark.parametrize("path", [*FIELDS][:4])
def test_in_a_tools_result_it_becomes_a_note(gateway, path):
    message = last_message(gateway, path, body_with(path, "cat.png", "tool"))
    assert message.content == "[An image was left out: this model cannot read it.]\nWhat?"


def test_audio_is_refused_from_a_user_and_noted_from_a_tool(gateway):
    content = [{"type": "input_audio", "input_audio": {"data": DIGITS}}]
    refusal = gateway.post(CHAT, {"messages": [{"role": "user", "content": content}]})
    assert message_of(refusal).startswith("messages[0].content[0].type is 'input_audio'")
    assert last_message(gateway, CHAT, {"messages": [{"role": "tool", "content": content}]}).content.startswith(
        "[Audio"
    )
