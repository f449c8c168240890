"""The version of pipecfg."""

__version__ = "0.1.0"
