"""What starts a folder's pipelines by itself."""

from pipecfg.server.triggers.watching import running
from pipecfg.server.triggers.webhooks import router

__all__ = ["router", "running"]
