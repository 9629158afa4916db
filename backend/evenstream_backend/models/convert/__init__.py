"""Imports a safetensors checkpoint as a GGUF, with NumPy alone."""

from evenstream_backend.models.convert.importer import PROJECTOR_NAME, Importer, description_files

__all__ = ["PROJECTOR_NAME", "Importer", "description_files"]
