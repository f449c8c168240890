"""Data pipelines written as a specification."""

from pipecfg.context import PipelineContext
from pipecfg.errors import ConfigError, Fault, PipelineError, StepError
from pipecfg.protocols import StepContext

__version__ = "0.1.0"
__all__ = ["ConfigError", "Fault", "PipelineContext", "PipelineError", "StepContext", "StepError"]
