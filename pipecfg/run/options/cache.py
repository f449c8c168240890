"""The option `cache`."""

from typing import Any

from pipecfg.run.call import Action, StepCall


def run(action: Action, call: StepCall, *, cache: bool) -> Any:
    """`true`: it is skipped when nothing that it depends on has changed. `false`: it always runs."""
    return call.run.cache.around(action, call, cache) if call.run.cache else action(call)
