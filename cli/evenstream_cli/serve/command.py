"""`evenstream serve`."""

from evenstream_cli.addresses import require_free_grpc_port
from evenstream_cli.flags import Values, with_flags
from evenstream_cli.logs import configure_logging
from evenstream_cli.serve.plan import make_plan
from evenstream_cli.serve.settings import SERVE_FIELDS


@with_flags(SERVE_FIELDS)
def serve(flags: Values) -> None:
    """Serve models over HTTP and gRPC, and restart a backend that crashes.

    \b
    Example:
      evenstream serve --model HuggingFaceTB/SmolLM2-1.7B-Instruct --max-context 8192
    """
    plan = make_plan(flags)
    configure_logging(plan.gateway.log_level, "gateway", plan.gateway.log_format)
    for backend in plan.backends:
        require_free_grpc_port(backend.host, backend.grpc_port)

    from evenstream_cli.serve.lifecycle import run  # Slow to import, and --help does not need it.

    run(plan, flags)
