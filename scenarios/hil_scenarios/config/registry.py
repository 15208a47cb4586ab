"""The registry that resolves a scenario section's `kind` to a built-in class or a plug-in."""

from collections.abc import Sequence
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any, NamedTuple

from pydantic import BaseModel, GetCoreSchemaHandler
from pydantic_core import CoreSchema, core_schema

from hil_drivers.core.options import NoOptions, Options, make_key_error, suggest_choice
from hil_scenarios.config.plugins import is_plugin, load_plugin


class Capabilities(NamedTuple):
    """What a component's class declares, each in a class attribute of the same name in capitals."""

    moves: bool = True  # a controller whose aim leaves its home position
    many_slices: bool = False  # an estimator that accepts more than one slice
    needs_shape: bool = False  # a predictor that needs the target's contour
    uses_truth: bool = False  # it is constructed with the image source, and reads the ground truth
    real: bool = False  # a driver of real hardware, which needs the wall clock


class UnimportedPlugin(BaseModel, extra="allow"):
    """A placeholder for a plug-in that was not imported. It holds the options as written."""


@dataclass(frozen=True)
class ComponentSpec[Component]:
    """The class that a scenario section names, with the section's validated options."""

    kind: str
    cls: type[Any]
    options: Any
    is_plugin: bool = False
    instance: Component | None = None  # given by the user, and used instead of a new one

    @property
    def capabilities(self) -> Capabilities:
        """The capabilities that the class declares, with defaults for the others."""
        defaults: dict[str, Any] = Capabilities._field_defaults
        return Capabilities(*(bool(getattr(self.cls, n.upper(), v)) for n, v in defaults.items()))

    def build_component(self, *arguments: object) -> Component:
        """Construct the class with `arguments`, preceded by the options if it has `Options`."""
        if self.instance is not None:
            return self.instance
        return self.cls(*[self.options] * hasattr(self.cls, "Options"), *arguments)


@dataclass(frozen=True, eq=False)
class ComponentRegistry[Component]:
    """The kinds that a section can name. In `Annotated`, it validates a field of the schema."""

    classes: dict[str, str]  # "module:Class" by kind, imported on first use
    requires_kind: bool = False  # otherwise the first kind is the default
    plugin_methods: Sequence[str] = ()  # that a plug-in must have; none if it takes no plug-in
    plugin_options: type[Options] | None = None  # the keys that every plug-in's section has

    @property
    def default_kind(self) -> str | None:
        """The kind of a section that names none."""
        return None if self.requires_kind else next(iter(self.classes))

    def load_classes(self, kind: str) -> tuple[type[Any], type[Options]]:
        """Import the built-in `kind`, and return its class and its options model."""
        cls = resolve_name(self.classes[kind])
        return cls, getattr(cls, "Options", cls)  # an event or a fault is its own options model

    def resolve_section(
        self, section: object, imports_plugins: bool = True
    ) -> ComponentSpec[Component]:
        """Validate `section`, a dict with a `kind` and its options.

        Without `imports_plugins`, a plug-in's file is not run and its options are not validated.
        """
        if not isinstance(section, dict):
            example = f"{{kind: {next(iter(self.classes))}}}"
            raise ValueError(f"write it as a section, such as {example}, not {section!r:.60}")
        values = dict(section)
        kind = values.pop("kind", self.default_kind)
        if self.plugin_methods and is_plugin(kind):
            if isinstance(kind, str) and not imports_plugins:
                return ComponentSpec(kind, UnimportedPlugin, UnimportedPlugin(**values), True)
            return self._resolve_plugin(kind, values)
        if (kind := str(kind).lower()) not in self.classes:
            problem = f"unknown kind {kind!r:.60}" if "kind" in section else "is missing"
            raise make_key_error("kind", f"{problem}; {suggest_choice(kind, self.classes)}")
        cls, options = self.load_classes(kind)
        return ComponentSpec(kind, cls, options.model_validate(values))

    def _resolve_plugin(self, plugin: Any, values: dict[str, Any]) -> ComponentSpec[Component]:
        """An instance is already constructed, so its section takes only `plugin_options`."""
        instance = None if isinstance(plugin, str | type) else plugin
        name, cls = load_plugin(plugin if instance is None else type(plugin), self.plugin_methods)
        base, options = self.plugin_options or Options, self.plugin_options or NoOptions
        if instance is None:
            options = getattr(cls, "Options", options)
        if not (isinstance(options, type) and issubclass(options, base)):
            problem = f"{cls.__name__}.Options must be a subclass of hil.{base.__name__}"
            raise make_key_error("kind", problem)
        return ComponentSpec(name, cls, options.model_validate(values), True, instance)

    def __get_pydantic_core_schema__(self, _: object, __: GetCoreSchemaHandler) -> CoreSchema:
        return core_schema.with_info_plain_validator_function(
            lambda section, info: self.resolve_section(section, **info.context or {}),
            serialization=core_schema.plain_serializer_function_ser_schema(
                lambda spec: {"kind": spec.kind, **spec.options.model_dump(mode="json")}
            ),
        )
