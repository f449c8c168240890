"""Triggers, which start a folder's pipelines on a schedule, a webhook, a new file or an event."""

from pipecfg.server.triggers.poller import run_triggers
from pipecfg.server.triggers.webhooks import router

__all__ = ["router", "run_triggers"]
