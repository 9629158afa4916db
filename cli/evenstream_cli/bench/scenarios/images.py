"""Pictures. These need a model that sees, such as SmolVLM with `--image-max-tokens 64`."""

import base64
import io

from evenstream_cli.bench.client import Json
from evenstream_cli.bench.errors import TrialFailed
from evenstream_cli.bench.scenarios.base import Figure, Figures, scenario
from evenstream_cli.bench.scenarios.cancelling import IDLE_LIMIT_S, PATIENCE_S
from evenstream_cli.bench.trial import Trial

COLOURS = {"red": (220, 0, 0), "green": (0, 150, 0), "blue": (0, 0, 220)}
QUESTION = "What color is this image? Answer with one word."


@scenario(
    by_default=False,
    first_token_s=Figure("A picture's first token", "seconds", "lower"),
    again_s=Figure("A second question on it", "seconds", "lower"),
    prompt_tokens=Figure("Its prompt", "tokens"),
    right=Figure("Named rightly", "of 1"),
)
async def image(trial: Trial) -> Figures:
    colour, url = _new_picture(trial)
    first = await trial.ask(_about(trial, url))
    again = await trial.ask(_about(trial, url, "Is there an animal in this image?"))
    return {
        "first_token_s": first.first_token_s,
        "again_s": again.first_token_s,
        "prompt_tokens": first.usage.get("prompt_tokens", 0),
        "right": colour in first.text.lower(),
    }


@scenario(
    by_default=False,
    worst_gap_ms=Figure("Worst gap beside a picture", "ms", "lower", charted=True),
    newcomer_s=Figure("The picture's own first token", "seconds", "lower"),
)
async def image_stall(trial: Trial) -> Figures:
    running = await trial.start_stream(trial.endless_story())
    await trial.pause(1)
    newcomer = await trial.ask(_about(trial, _new_picture(trial)[1]))
    if not running.is_open:
        raise TrialFailed("the stream ended before the picture was read")
    gaps_s = (await running.hang_up()).gaps_s(newcomer.sent_at, newcomer.sent_at + newcomer.first_token_s)
    return {"worst_gap_ms": 1000 * max(gaps_s), "newcomer_s": newcomer.first_token_s}


@scenario(
    by_default=False,
    needs_pid=True,
    busy_s=Figure("Work after a hang-up: encoding", "seconds", "lower"),
    right=Figure("The same picture then named rightly", "of 1"),
)
async def image_hangup(trial: Trial) -> Figures:
    colour, url = _new_picture(trial)
    call = trial.send(_about(trial, url))
    await trial.pause(PATIENCE_S)
    if not (await call.hang_up()).hung_up:
        raise TrialFailed("the reply ended before the hang-up")
    busy_s = await trial.processes.wait_until_idle(IDLE_LIMIT_S)
    return {"busy_s": busy_s, "right": colour in (await trial.ask(_about(trial, url))).text.lower()}


def _new_picture(trial: Trial) -> tuple[str, str]:
    """A plain colour, in a shade that no cache has seen."""
    from PIL import Image  # Only an install with a backend has it.

    colour, file = trial.random.choice(list(COLOURS)), io.BytesIO()
    shade = tuple(level + trial.random.randrange(32) for level in COLOURS[colour])
    Image.new("RGB", (512, 512), shade).save(file, "PNG")
    return colour, f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def _about(trial: Trial, url: str, question: str = QUESTION) -> Json:
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": question}]
    return trial.chat(question, messages=[{"role": "user", "content": content}], temperature=0, max_tokens=6)
