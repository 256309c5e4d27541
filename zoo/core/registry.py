"""Discovers the installed plugins. A broken plugin or a name conflict is reported, and the other plugins still load."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import Any, Literal

import pluggy

from zoo.core import hooks
from zoo.core.distributions import CORE_DISTRIBUTION, ENTRY_POINT_GROUP
from zoo_featurestore.errors import UserError, format_suggestion
lazy from zoo.core.model import Ensemble, Model
lazy from zoo_featurestore.features.base import Feature

Role = Literal["model", "ensemble", "feature kind", "recipe"]
HOOKS: dict[Role, str] = {
    "model": "zoo_models",
    "ensemble": "zoo_ensembles",
    "feature kind": "zoo_feature_kinds",
    "recipe": "zoo_recipes",
}


@dataclass(frozen=True)
class Registration:
    """The class or recipe path `value`, and the name of the distribution `package` that registers it."""

    value: Any
    package: str


class Registry:
    """The models, ensembles, feature kinds and recipes of the installed plugins. `problems` lists the load errors."""

    def __init__(self) -> None:
        self.problems: list[str] = []
        self._manager = _create_plugin_manager()
        self._packages: dict[str, str] = {}  # by plugin name
        self._registrations: dict[Role, dict[str, Registration]] = {}
        plugins = [(_get_package_name(point), point) for point in entry_points(group=ENTRY_POINT_GROUP)]
        for package, entry_point in sorted(plugins, key=_get_precedence):
            self._load_plugin(package, entry_point)

    def _load_plugin(self, package: str, entry_point: EntryPoint) -> None:
        plugin_name = f"{package}:{entry_point.name}"
        try:
            self._manager.register(entry_point.load(), plugin_name)
            self._manager.check_pending()
            self._packages[plugin_name] = package
        except (Exception, SystemExit) as error:
            if self._manager.has_plugin(plugin_name):
                self._manager.unregister(name=plugin_name)
            self._record_error(plugin_name, error)

    def _record_error(self, plugin_name: str, error: BaseException) -> None:
        self.problems.append(f"The plugin {plugin_name} is broken: {type(error).__name__}: {error}")

    def get_registrations(self, role: Role) -> Mapping[str, Registration]:
        """Return the registrations for `role` by name.

        In a name conflict clickzoo takes precedence, and then the package that is first in alphabetical order.
        """
        if role not in self._registrations:
            self._registrations[role] = self._collect_registrations(role)
        return self._registrations[role]

    def _collect_registrations(self, role: Role) -> dict[str, Registration]:
        registrations: dict[str, Registration] = {}
        for implementation in getattr(self._manager.hook, HOOKS[role]).get_hookimpls():
            plugin_name = implementation.plugin_name
            try:
                for name, value in implementation.function().items():
                    _check_base_class(role, name, value)
                    registration = registrations.setdefault(name, Registration(value, self._packages[plugin_name]))
                    if registration.value is not value:
                        self.problems.append(
                            f"The {role} {name!r} of {plugin_name} is ignored: {registration.package} has that name."
                        )
            except Exception as error:
                self._record_error(plugin_name, error)
        return registrations

    def get_plugin(self, role: Role, name: object, error_location: str = "") -> Any:
        """Return the value registered as `name` for `role`, or raise `UserError` prefixed with `error_location`."""
        registrations = self.get_registrations(role)
        if isinstance(name, str) and name in registrations:
            return registrations[name].value
        problem = "none is given" if name is None else f"there is no {role} {name!r}"
        message = " ".join([f"{problem}. {format_suggestion(str(name), registrations)}", *self.problems])
        raise UserError(f"{error_location}: {message}" if error_location else message[0].upper() + message[1:])

    @contextmanager
    def register_temporarily(self, role: Role, plugin_class: type) -> Iterator[str]:
        """Register `plugin_class` for `role` under its class name while the context is open, and yield that name."""
        original = dict(self.get_registrations(role))
        name = plugin_class.__name__
        self._registrations[role] = original | {name: Registration(plugin_class, plugin_class.__module__)}
        try:
            yield name
        finally:
            self._registrations[role] = original

    def create_hook_relay(self, *listeners: object) -> Any:
        """Return a pluggy hook relay that sends one command's events to the plugins and to `listeners`."""
        manager = _create_plugin_manager()
        plugins = [self._manager.get_plugin(name) for name in self._packages]
        for listener in (*plugins, *listeners):
            manager.register(listener)
        return manager.hook


def _create_plugin_manager() -> pluggy.PluginManager:
    manager = pluggy.PluginManager("zoo")
    manager.add_hookspecs(hooks)
    return manager


def _get_package_name(entry_point: EntryPoint) -> str:
    return entry_point.dist.name if entry_point.dist else entry_point.module


def _get_precedence(plugin: tuple[str, EntryPoint]) -> tuple[bool, str, str]:
    package, entry_point = plugin
    return package != CORE_DISTRIBUTION, package, entry_point.name


def _check_base_class(role: Role, name: str, value: Any) -> None:
    if role == "recipe":
        return
    if role == "feature kind":
        base_class: type = Feature
    else:
        base_class = Model if role == "model" else Ensemble
    if not (isinstance(value, type) and issubclass(value, base_class)):
        raise TypeError(f"the {role} {name!r} is not a subclass of zoo.plugin.{base_class.__name__}")


@cache
def get_registry() -> Registry:
    """Return the process's registry. The entry points are read once, on the first call."""
    return Registry()
