"""`echo` and `suffix` on /v1/completions."""

import pytest

from evenstream.v1 import inference_pb2 as pb
from tests.gateway.rig import ANSWER, COMPLETIONS, events_of
from tests.support.fake_backend import accepted, delta, finished


def scored(piece, logprob):
    chosen = pb.Logprob(piece=piece.encode(), logprob=logprob)
    return pb.TokenLogprobs(chosen=chosen, top=[pb.Logprob(piece=b"top", logprob=-0.5)] if logprob else [])


PROMPT = [scored("<s>", 0), scored("Caf\xe9", -1), scored(" au", -2)]
SCRIPT = [accepted(), delta(" lait", prompt_logprobs=PROMPT, logprobs=[scored(" lait", -3)]), finished()]


def complete(gateway, *scripts, **fields):
    gateway.backend.scripts.extend(scripts)
    return gateway.post(COMPLETIONS, {"prompt": "Caf\xe9 au", "echo": True} | fields)


def test_suffix_reaches_the_backend(gateway):
    complete(gateway, echo=False, suffix="end")
    assert gateway.backend.calls[0].request.suffix == "end"


def test_echo_of_text_costs_no_scoring(gateway):
    choices = complete(gateway, prompt=["a ", "b "], n=2).json()["choices"]
    assert [choice["text"] for choice in choices] == [prompt + ANSWER for prompt in ("a ", "a ", "b ", "b ")]
    assert not any(call.request.prompt_logprobs for call in gateway.backend.calls)


def test_echo_of_token_ids_spells_them(gateway):
    (choice,) = complete(gateway, SCRIPT, prompt=[1, 2, 3]).json()["choices"]
    assert (choice["text"], choice["logprobs"]) == ("<s>Caf\xe9 au lait", None)
    assert gateway.backend.calls[0].request.prompt_logprobs


@pytest.mark.parametrize("stream", [False, True])
def test_the_prompts_logprobs_come_first(gateway, stream):
    response = complete(gateway, SCRIPT, logprobs=1, stream=stream)
    (choice,) = (events_of(response.text)[0] if stream else response.json())["choices"]
    assert choice["text"] == "Caf\xe9 au lait"
    assert choice["logprobs"] == {
        "tokens": ["<s>", "Caf\xe9", " au", " lait"],
        "token_logprobs": [None, -1, -2, -3],
        "top_logprobs": [None, {"top": -0.5, "Caf\xe9": -1}, {"top": -0.5, " au": -2}, {"top": -0.5, " lait": -3}],
        "text_offset": [0, 0, 4, 7],
    }


def test_a_harness_that_cuts_off_the_last_entry_keeps_the_whole_prompt_when_the_model_ends_at_once(gateway):
    ends_at_once = [accepted(), delta(prompt_logprobs=PROMPT, end_logprobs=scored("</s>", -0.25)), finished()]
    reply = complete(gateway, SCRIPT, ends_at_once, prompt=[[1, 2, 3]] * 2, logprobs=1, max_tokens=1).json()
    assert [choice["logprobs"]["token_logprobs"][1:-1] for choice in reply["choices"]] == [[-1, -2]] * 2
    assert reply["choices"][1]["logprobs"]["top_logprobs"][-1] == {"top": -0.5, "</s>": -0.25}


def test_no_tokens_gives_the_prompt_alone(gateway):
    reply = complete(gateway, SCRIPT, logprobs=0, max_tokens=0).json()
    (choice,) = reply["choices"]
    assert (choice["text"], choice["finish_reason"]) == ("Caf\xe9 au", "length")
    assert (choice["logprobs"]["token_logprobs"], reply["usage"]["completion_tokens"]) == ([None, -1, -2], 0)
    assert gateway.backend.calls[0].request.max_tokens == 1


@pytest.mark.parametrize("given", [{"echo": True}, {"suffix": "x"}])
def test_chat_points_to_completions(gateway, given):
    assert "/v1/completions" in gateway.chat(**given).json()["error"]["message"]
