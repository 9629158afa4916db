"""Pictures, through real processes. A tiny random model shows the promises; SmolVLM, behind `slow`, the answers."""

import base64
import io
import os
import signal

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont

from evenstream.v1 import inference_pb2 as pb
from tests.support.rpc import generate
from tests.support.servers import Server
from tests.support.tiny_models import write_tiny_model, write_tiny_projector

COLOUR = "What color is this image? Answer with one word."
SHAPE = "What shape is this? Answer with one word."
WORD = "What word is this?"


def png(image):
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()


def noise(seed, size=(96, 64)):
    return png(Image.frombytes("RGB", size, np.random.default_rng(seed).bytes(3 * size[0] * size[1])))


def drawn(what):
    image = Image.new("RGB", (512, 512), what if what in ("red", "green", "blue") else "white")
    pen = ImageDraw.Draw(image)
    if what == "circle":
        pen.ellipse((106, 106, 406, 406), "black")
    elif what == "triangle":
        pen.polygon([(256, 106), (106, 406), (406, 406)], "black")
    elif what == "tiger":
        pen.text((256, 256), "TIGER", "black", ImageFont.load_default(size=96), "mm")
    return png(image)


def about(picture, question, **image):
    return [{"role": "user", "parts": [{"image": {"data": picture, **image}}, {"text": question}]}]


def tiles_encoded(server):
    return server.status().totals.encoded_tiles


def in_dialect(server, dialect, picture, question):
    data = base64.b64encode(picture).decode()
    url, text = f"data:image/png;base64,{data}", {"type": "text", "text": question}

    def post(path, **body):
        return server.http.post(path, json={"model": "any", "temperature": 0, **body}).raise_for_status().json()

    match dialect:
        case "chat":
            message = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}, text]}
            return post("/v1/chat/completions", messages=[message], max_tokens=8)["choices"][0]["message"]["content"]
        case "responses":
            parts = [{"type": "input_image", "image_url": url}, {"type": "input_text", "text": question}]
            reply = post("/v1/responses", input=[{"role": "user", "content": parts}], max_output_tokens=8)
            return reply["output"][0]["content"][0]["text"]
        case "messages":
            image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}
            reply = post("/v1/messages", messages=[{"role": "user", "content": [image, text]}], max_tokens=8)
            return reply["content"][0]["text"]
        case "ollama":
            message, options = (
                {"role": "user", "content": question, "images": [data]},
                {"temperature": 0, "num_predict": 8},
            )
            return post("/api/chat", messages=[message], options=options, stream=False)["message"]["content"]
    return generate(server, messages=about(picture, question), temperature=0, max_tokens=8).text


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("seer")
    write_tiny_model(folder / "tiny.gguf", "mrope")
    write_tiny_projector(folder / "mmproj-tiny.gguf", "qwen2vl_merger")
    with Server("serve", "--model", folder, "--parallel", 2, "--max-context", 2048, "--deterministic") as server:
        yield server.wait_until_ready()


def first_logprobs(server, picture, question="What is it?"):
    answer = generate(server, messages=about(picture, question), temperature=0, max_tokens=1, top_logprobs=5)
    return [each.logprob for each in answer.logprobs[0].top], answer.finished.usage.cached_tokens


def test_a_picture_is_encoded_once_and_never_taken_for_another_of_its_size(tiny):
    first, _ = first_logprobs(tiny, noise(1))
    num_encoded = tiles_encoded(tiny)
    _, num_cached = first_logprobs(tiny, noise(1), "And now?")
    assert (tiles_encoded(tiny), num_cached > 96) == (num_encoded, True)
    other, num_cached = first_logprobs(tiny, noise(2))
    assert (tiles_encoded(tiny), num_cached < 96) == (num_encoded + 1, True)
    assert other != pytest.approx(first, abs=0.01)
    assert first_logprobs(tiny, noise(1))[0] == pytest.approx(first, abs=0.01)


def test_every_dialect_shows_the_model_the_same_picture(tiny):
    dialects = ("chat", "responses", "messages", "ollama", "grpc")
    before = tiles_encoded(tiny)
    answers = {in_dialect(tiny, dialect, noise(3), "What is it?") for dialect in dialects}
    assert (len(answers), tiles_encoded(tiny)) == (1, before + 1)


def test_a_stream_with_a_picture_goes_on_after_a_crash(tiny):
    request = {"messages": about(noise(4), "Go on."), "temperature": 0, "max_tokens": 1500, "top_logprobs": 0}
    pid, events = tiny.backend_pid(), tiny.grpc.generate(pb.GenerateRequest(**request))
    begun = next(event for event in events if event.delta.token_ids)
    os.kill(pid, signal.SIGKILL)
    tokens = [token for event in (begun, *events) for token in event.delta.token_ids]
    assert len(tokens) == 1500
    assert tokens == generate(tiny.wait_until_ready(), **request).token_ids


@pytest.fixture(scope="module")
def smolvlm():
    flags = ("--model", "HuggingFaceTB/SmolVLM-256M-Instruct", "--image-max-tokens", 64, "--max-context", 1024)
    with Server("serve", *flags, "--parallel", 2) as server:
        yield server.wait_until_ready()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dialect", "what", "question"),
    [
        ("chat", "red", COLOUR),
        ("responses", "blue", COLOUR),
        ("messages", "circle", SHAPE),
        ("ollama", "triangle", SHAPE),
        ("grpc", "tiger", WORD),
    ],
)
def test_smolvlm_names_what_was_drawn(smolvlm, dialect, what, question):
    assert what in in_dialect(smolvlm, dialect, drawn(what), question).lower()


@pytest.mark.slow
def test_a_hang_up_stops_the_encode_and_spoils_nothing(smolvlm):
    request = {"messages": about(drawn("green"), COLOUR, low_detail=True), "temperature": 0, "max_tokens": 8}
    before, stream = tiles_encoded(smolvlm), smolvlm.grpc.generate(pb.GenerateRequest(**request))
    next(stream)
    smolvlm.wait_until(lambda: any(s.phase == pb.Slot.PHASE_ENCODING for s in smolvlm.status().slots), "it encoded")
    stream.close()
    smolvlm.wait_until_idle()
    assert tiles_encoded(smolvlm) == before
    assert "green" in generate(smolvlm, **request).text.lower()
    assert tiles_encoded(smolvlm) == before + 1
