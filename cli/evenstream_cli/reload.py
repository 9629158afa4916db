"""`evenstream reload`."""

from evenstream.errors import StartupError
from evenstream_cli.remote import DEFAULT_URL, ApiKey, Roots, Url, call, open_client
from evenstream_cli.terminal import harmless


def reload(url: Url = DEFAULT_URL, api_key: ApiKey = None, ca: Roots = None) -> None:
    """Have a running server reread its config, as SIGHUP does, and wait for the result.

    Running streams finish on the old models. A broken config changes nothing.
    """
    with open_client(url, api_key, ca) as client:
        changes = call(client, "POST", "/reload")
    if "error" in changes:  # A long load had let status 200 out.
        raise StartupError(harmless(changes["error"]["message"]))
    lines = [f"{verb.title()} {harmless(name)}." for verb, names in changes.items() for name in names]
    print("\n".join(lines) or "No model has changed.")
