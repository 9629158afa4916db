"""The life of one Generate call: admit, prepare, submit, stream, and cancel whatever is left."""

import asyncio
from collections.abc import Sequence as Run
from dataclasses import dataclass, replace
from typing import Any

from evenstream.errors import BadRequest, Overloaded, TimedOut
from evenstream.v1 import inference_pb2 as pb
from evenstream_backend.cancellation import check_cancelled
from evenstream_backend.engine.loop import EngineLoop
from evenstream_backend.engine.sequence import Caller, Sequence, SequenceGroup
from evenstream_backend.loading.generator import Generator
from evenstream_backend.rpc.admission import Admission
from evenstream_backend.rpc.calls import Context
from evenstream_backend.rpc.outputs import ChoiceListener, OutputCollector, OutputDispatcher, Route
from evenstream_backend.rpc.requests import read_chat, read_num_choices, read_priority, read_request, read_token_ids
from evenstream_backend.rpc.servicer import Service
from evenstream_backend.rpc.status import describe_engine, describe_progress
from evenstream_backend.rpc.tracker import Call, Observer, Tracker
from evenstream_backend.rpc.workers import Workers
from evenstream_backend.settings import BackendSettings
from evenstream_backend.tokens import pack

_PROGRESS_S = 0.8


@dataclass(frozen=True)
class JobMaker:
    model: Generator
    courier: OutputDispatcher
    observers: Run[Observer]

    def make(
        self, message: pb.GenerateRequest, call: Call, outbox: OutputCollector
    ) -> tuple[SequenceGroup, pb.Accepted]:
        vocabulary, route = self.model.vocabulary, Route(call, outbox, self.courier, self.observers)
        request = read_request(message, self.model.info.vocabulary_size, self.model.preparer.defaults.sampling)
        fingerprint = self._fingerprint(message.adapter)
        resumed = self._resumed_choices(message, fingerprint, request.num_choices)
        prepared = self.model.preparer.prepare(request)
        if message.prompt_logprobs and prepared.spans:
            raise BadRequest(
                "prompt_logprobs cannot score a prompt with images. Leave it out.", field="prompt_logprobs"
            )
        job = SequenceGroup(
            id=call.request_id,
            prompt=pack(prepared.prompt_tokens),
            spans=prepared.spans,
            max_tokens=prepared.max_tokens,
            end_ids=vocabulary.end_ids,
            sampling=request.sampling,
            caller=Caller(call.tenant, message.user),
            cache_salt=message.cache_salt,
            adapter=message.adapter,
            scores_prompt=message.prompt_logprobs,
            priority=read_priority(message),
            prefill_only=message.prefill_only,
            cache_group=call.key.group or "",
            max_running=call.key.max_running,
        )
        for index, choice in enumerate(resumed):
            check_cancelled()
            if not choice.finished:
                constraint, parser = prepared.start(index)
                listener = ChoiceListener(index, parser, vocabulary, route, capped=prepared.capped)
                sequence = job.add_choice(index, listener, constraint)
                try:
                    self._replay(sequence, choice, f"resume.choices[{index}].token_ids")
                finally:
                    sequence.release()  # Its constraint needs no helper while it waits for a slot.
                listener.forget()
        accepted = pb.Accepted(
            request_id=call.request_id,
            model=message.adapter or self.model.info.name,
            model_fingerprint=fingerprint,
            prompt_tokens=len(job.prompt),
            seed=request.sampling.seed,
            unenforced_keywords=prepared.unenforced,
            prompt_time=prepared.prompt_time,
            dropped_messages=prepared.dropped_messages,
        )
        return job, accepted

    def _fingerprint(self, adapter: str) -> str:
        adapters = self.model.adapter_fingerprints
        if adapter and adapter not in adapters:
            known = ", ".join(adapters) or "none"
            raise BadRequest(f"adapter is {adapter[:80]!r}, but this model's adapters are: {known}.", field="adapter")
        return adapters.get(adapter, "") + self.model.info.fingerprint

    def _resumed_choices(
        self, message: pb.GenerateRequest, fingerprint: str, num_choices: int
    ) -> list[pb.ResumedChoice]:
        if not message.HasField("resume"):
            return [pb.ResumedChoice()] * num_choices
        if message.resume.model_fingerprint != fingerprint:
            problem = "The stream began on other weights than this server's, so it cannot go on. Send it afresh."
            raise BadRequest(problem, field="resume.model_fingerprint", code="model_changed")
        if len(message.resume.choices) != num_choices:
            problem = f"resume.choices has {len(message.resume.choices)} items, but n is {num_choices}."
            raise BadRequest(problem, field="resume.choices")
        return list(message.resume.choices)

    def _replay(self, sequence: Sequence, choice: pb.ResumedChoice, field: str) -> None:
        for token in read_token_ids(field, choice.token_ids, self.model.info.vocabulary_size):
            check_cancelled()
            if sequence.ending:
                raise BadRequest(f"{field} goes on after the answer's end. Send it as it was received.", field=field)
            sequence.append(token)


class Generation(Service):
    def __init__(self, model: Generator, settings: BackendSettings, tracker: Tracker, workers: Workers) -> None:
        interval_s = min(settings.coalesce_ms / 1000, model.engine.gap_s)
        dispatcher = OutputDispatcher(asyncio.get_running_loop().call_soon_threadsafe, interval_s)
        self.info = model.info
        self.vocabulary = model.vocabulary
        self.loop: EngineLoop[SequenceGroup] = EngineLoop(model.engine, dispatcher.before_wait)
        self._model = model
        self._settings = settings
        self._workers = workers
        self._jobs = JobMaker(model, dispatcher, tracker.observers)
        self._admission = Admission(model.engine.model.num_slots, settings.max_queue)

    async def generate(self, message: pb.GenerateRequest, call: Call, context: "Context[Any, Any]") -> None:
        caller, outbox = Caller(call.tenant, message.user), OutputCollector()
        admission = self._admission.for_priority(read_priority(message))
        with admission.place(caller, read_num_choices(message), is_resume=call.is_resume):
            job, accepted = await self._workers.run(message, self._jobs.make, message, call, outbox, tenant=call.tenant)
            await context.write(pb.GenerateResponse(accepted=accepted))
            self.loop.submit(job)
            try:
                await self._stream(job, outbox, context)
            except Overloaded as error:
                error.retry_after_s = self._admission.retry_after_s()
                raise
            finally:
                if any(sequence.finished_at is None for sequence in job.sequences):
                    self.loop.cancel(job)
                call.usage.prompt_tokens, call.usage.cached_tokens = len(job.prompt), job.num_cached or 0
                call.usage.completion_tokens = sum(sequence.num_generated for sequence in job.sequences)

    def tokenize(self, message: pb.TokenizeRequest) -> list[int]:
        preparer = self._model.preparer
        if not message.messages:
            return preparer.tokenize_text(
                message.text, parse_special=message.parse_special, add_bos=message.add_special
            )
        parts = {name: getattr(message, name) for name in ("messages", "tools", "chat_template_kwargs")}
        chat = read_chat(pb.GenerateRequest(**parts, continue_final_message=message.continue_final_message))
        opens_turn = message.add_generation_prompt or not message.HasField("add_generation_prompt")
        return preparer.tokenize_chat(replace(chat, add_generation_prompt=opens_turn))

    def describe(self, viewer: str | None = None) -> pb.GetStatusResponse:
        status = describe_engine(self._model.engine, viewer)
        status.limits.max_queue = self._settings.max_queue
        return status

    async def _stream(self, job: SequenceGroup, outbox: OutputCollector, context: "Context[Any, Any]") -> None:
        timeout_s, num_open = self._settings.slow_reader_timeout_s, len(job.sequences)
        has_written = False
        while num_open:
            response = await outbox.take(_PROGRESS_S)
            if response is None:
                response = pb.GenerateResponse(progress=describe_progress(self._model.engine, job))
            elif not has_written and response.HasField("delta"):
                response.delta.cached_tokens, has_written = job.num_cached or 0, True
            elif response.HasField("finished"):
                timings = response.finished.timings
                self._admission.note_service((timings.prompt_ms + timings.generation_ms) / 1000)
                num_open -= 1
            try:
                async with asyncio.timeout(timeout_s):
                    await context.write(response)
            except TimeoutError:
                raise TimedOut(f"The stream was left unread for {timeout_s:g} s.", code="slow_reader") from None
