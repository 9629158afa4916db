"""Loads a model for the job that it does, choosing every setting that was left open."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from evenstream.errors import StartupError
from evenstream.v1 import inference_pb2 as pb
from evenstream_backend.llama.library import has_gpu
from evenstream_backend.llama.weights import Weights
from evenstream_backend.loading import memory, resources
from evenstream_backend.loading.contexts import base_options, most_threads
from evenstream_backend.loading.generator import Generator, load_generator
from evenstream_backend.loading.pooler import Pooler, load_pooler, pooling_of
from evenstream_backend.models import ResolvedModel, resolve
from evenstream_backend.settings import BackendSettings


def load(settings: BackendSettings) -> Generator | Pooler:
    resolved = resolve(settings.model)
    room = memory.Room(resources.free_memory_bytes())
    try:
        gpu_layers = _gpu_layers(resolved, settings)
        weights = Weights(
            resolved.path, gpu_layers=gpu_layers, kernels=settings.kernels, threads=most_threads(settings)
        )
    except StartupError as error:
        raise StartupError(f"{error} {resolved.advice}".rstrip()) from None
    info = pb.ModelInfo(
        name=settings.model_name or resolved.name,
        aliases=settings.alias,
        fingerprint=resolved.fingerprint,
        architecture=weights.architecture,
        num_parameters=weights.num_parameters,
        vocabulary_size=weights.vocabulary_size,
        quantization=weights.quantization,
        num_bytes=weights.num_bytes,
    )
    # The warm-up passes run on a thread that then ends. OpenMP keeps a team for each live thread that has computed,
    # and once it has more threads than there are cores they sleep at every barrier, which slows a pass by a third.
    try:
        with ThreadPoolExecutor(1, "load") as thread:
            if pooling := settings.pooling or pooling_of(weights):
                return thread.submit(load_pooler, weights, info, pooling, settings).result()
            return thread.submit(load_generator, weights, info, settings, resolved, room).result()
    except StartupError:
        weights.close()
        raise


def _gpu_layers(resolved: ResolvedModel, settings: BackendSettings) -> int | None:
    if settings.gpu_layers is not None or not has_gpu():
        return settings.gpu_layers
    draft = resolve(settings.draft_model).path if settings.draft_model else None
    companions = [path for path in (draft, settings.mmproj or resolved.projector) if path]
    with closing(Weights(resolved.path, is_dry=True)) as dry:
        return memory.fit_gpu_layers(dry, base_options(dry, settings), settings, companions)
