"""The option `cache`."""

from typing import Any

from pipecfg.run.call import Action, Call


def cache(action: Action, call: Call, *, cache: bool) -> Any:
    """`true`: it is skipped when nothing that it depends on has changed. `false`: it always runs."""
    return call.session.cache().around(action, call, cache) if call.session.cache else action(call)
