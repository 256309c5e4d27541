"""The `plugins` command."""

from dataclasses import dataclass

from zoo.core.registry import HOOKS, get_registry


@dataclass(frozen=True)
class Plugin:
    """One installed model, ensemble, feature kind or recipe, or one problem with an installed plugin."""

    role: str  # model, ensemble, feature kind, recipe; or problem, for one that is broken or clashes
    name: str
    package: str
    summary: str


def plugins() -> list[Plugin]:
    """Return everything that is registered, followed by the registration problems."""
    registry = get_registry()
    entries = []
    for role in HOOKS:
        for name, registration in sorted(registry.get_registrations(role).items()):
            if " " in name:  # internal feature kinds have a space in their names
                continue
            if role == "recipe":
                description = registration.value.read_text("utf-8").lstrip("# ")
            else:
                description = registration.value.__doc__ or ""
            entries.append(Plugin(role, name, registration.package, description.strip().partition("\n")[0]))
    return entries + [Plugin("problem", "", "", problem) for problem in registry.problems]
