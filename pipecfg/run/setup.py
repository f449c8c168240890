"""Makes a run for a config."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from pipecfg.bind.registry import Registry
from pipecfg.bind.scope import Environment
from pipecfg.bind.signature import strategy_of
from pipecfg.bind.user_modules import UserModules
from pipecfg.errors import ConfigError, Refused, UsageError
from pipecfg.protocols import EngineSettings
from pipecfg.run.resources import Resources, Wait
from pipecfg.run.state import Host, Run
from pipecfg.spec.model import Config


def new_run(
    config: Config,
    host: Host,
    overrides: Mapping[str, object],
    wait: Wait | None = None,
    modules: UserModules | None = None,
) -> Run:
    """`wait` awaits on the caller's event loop. `modules` are imports that no run has used yet."""

    def open_resource(name: str) -> object:
        from pipecfg.run.settings import bind_resource

        return bind_resource(run, config.resources[name])()

    run = Run(
        config,
        host,
        modules or UserModules(config.modules_folder or config.folder, list(config.modules)),
        Registry(host.strategies, host.substitute),
        Environment(config.environment, overrides, host.secrets),
        Resources({name: partial(open_resource, name) for name in config.resources} | host.resources, wait),
    )
    run.listeners.wait, run.pending.engine = run.resources.wait, host.engine or EngineSettings()
    return run


def load_modules(run: Run) -> None:
    """Add the functions of the config's modules to the registry. Call it while they are importable."""
    faults = []
    for module, line in run.config.modules.items():
        try:
            strategies = [strategy_of(function, name) for name, function in run.modules.functions(module).items()]
            run.registry.add_module(Path(module).name.removesuffix(".py"), strategies)
        except UsageError as error:
            faults.append(replace(run.config.document.fault(line, str(error)), refused=isinstance(error, Refused)))
    if faults:  # checking would only add that each of their strategies is unknown
        raise ConfigError([*run.config.faults, *faults])
