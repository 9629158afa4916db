"""`evenstream backend`."""

from evenstream_backend.settings import BackendSettings
from evenstream_cli.backend_process import run_backend
from evenstream_cli.flags import Values, load_settings, with_flags


@with_flags(BackendSettings.model_fields)
def backend(flags: Values) -> None:
    """Serve one model over gRPC.

    \b
    Example:
      evenstream backend --model model.gguf --grpc-port 50052
    """
    run_backend(load_settings(BackendSettings, flags), "backend")
