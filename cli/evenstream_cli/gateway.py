"""`evenstream gateway`."""

from evenstream_cli.flags import Values, load_settings, with_flags
from evenstream_cli.logs import configure_logging
from evenstream_gateway.settings import GatewaySettings


@with_flags(GatewaySettings.model_fields)
def gateway(flags: Values) -> None:
    """Serve the HTTP API in front of backends that run elsewhere.

    \b
    Example:
      evenstream gateway --backend 10.0.0.5:50051 --backend 10.0.0.6:50051
    """
    settings = load_settings(GatewaySettings, flags)
    configure_logging(settings.log_level, "gateway", settings.log_format)

    from evenstream_gateway.server import run  # Slow to import, and --help does not need it.

    run(settings)
