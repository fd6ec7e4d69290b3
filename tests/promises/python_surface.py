"""The surface of the Python API, read from the public names alone.

A record that is not itself public goes by the path that reaches it, as in
`inferry.Status.workers.memory`, so its class may be renamed or moved. Callers only read such a
record, so its attributes count and its methods do not.
"""

import dataclasses
import dis
import functools
import importlib
import inspect
import typing
from inspect import Parameter

import msgspec

from tests.promises.surface import REQUIRED, add

MODULES = ("inferry", "inferry.batch", "inferry.ocr")
# Only Inferry can make these, since their constructors take private types.
MADE_BY_INFERRY = {"GeneratedImage", "ImageJob", "ImageModel", "Job", "Pipeline", "TextModel"}
PROTOCOL_METHODS = {"__aiter__", "__await__", "__call__", "__enter__", "__exit__", "__iter__"}
PROTOCOL_METHODS |= {"__aenter__"}
PLAIN_VALUES = (type(None), bool, int, float, str, bytes, tuple, list, dict)


def python_surface():
    public = {}
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            public[f"{module.__name__}.{name}"] = getattr(module, name)
    reader = Reader(public)
    for key, value in public.items():
        reader.add_public_name(key, value)
    return reader.surface


class ForwardNames(dict):
    """Resolves quoted annotations, whose names are often imported only for type checkers."""

    def __init__(self, public, owner):
        super().__init__({key.rpartition(".")[2]: value for key, value in public.items()})
        self.update(vars(inspect.getmodule(owner)))

    def __missing__(self, name):
        return __builtins__.get(name, typing.Any)


class Reader:
    def __init__(self, public):
        self.surface = {}
        self._public = public
        self._class_names = {value: key for key, value in public.items() if inspect.isclass(value)}

    def add_public_name(self, key, value):
        if inspect.isfunction(value):
            self._add_function(key, value)
        elif inspect.isclass(value):
            self._add_class(key, value)
        else:
            add(self.surface, key)
            self._add_type(key, value)

    def _add_class(self, key, cls):
        add(self.surface, key, "class")
        for base in cls.__mro__[1:-1]:
            if base in self._class_names:
                add(self.surface, key, f"subclass of {self._class_names[base]}")
            elif base.__module__ == "builtins":
                add(self.surface, key, f"subclass of {base.__name__}")
            elif base is msgspec.Struct:
                add(self.surface, key, "subclass of msgspec.Struct")
        if issubclass(cls, Exception):
            add(self.surface, key, f"code {cls.code}")
        if cls.__name__ not in MADE_BY_INFERRY and not issubclass(cls, dict):
            self._add_parameters(key, constructor_parameters(cls))
        self._add_attributes(key, cls)
        self._add_methods(key, cls)

    def _add_attributes(self, key, cls):
        if issubclass(cls, tuple):
            add(self.surface, key, f"unpacks into {', '.join(cls._fields)}")
        for name in attributes_set_by_init(cls):
            add(self.surface, f"{key}.{name}", "attribute")
        for name, annotation in self._hints(cls).items():
            if not name.startswith("_"):
                add(self.surface, f"{key}.{name}", "attribute")
                self._add_type(f"{key}.{name}", annotation)
        for name, member in own_members(cls).items():
            if isinstance(member, property | functools.cached_property):
                getter = member.fget if isinstance(member, property) else member.func
                add(self.surface, f"{key}.{name}", "attribute")
                self._add_type(f"{key}.{name}", self._hints(getter).get("return"))

    def _add_methods(self, key, cls):
        for name, member in own_members(cls).items():
            if isinstance(member, classmethod | staticmethod):
                add(self.surface, f"{key}.{name}", "called on the class")
                self._add_function(f"{key}.{name}", getattr(cls, name))
            elif inspect.isfunction(member):
                self._add_function(f"{key}.{name}", member, takes_self=True)

    def _add_function(self, key, function, takes_self=False):
        add(self.surface, key, "async" if inspect.iscoroutinefunction(function) else "callable")
        if key.endswith("__exit__"):  # Python alone calls it.
            return
        parameters = list(inspect.signature(function).parameters.values())
        if takes_self:
            del parameters[0]
        hints = self._hints(function)
        self._add_parameters(key, spell_out_keywords(parameters, hints))
        for kind in types_in(hints.get("return")):
            if self._is_private_record(kind):
                self._add_attributes(f"{key}()", kind)

    def _add_parameters(self, key, parameters):
        for position, parameter in enumerate(parameters, 1):
            if parameter.kind is Parameter.VAR_POSITIONAL:
                add(self.surface, f"{key} *")
            elif parameter.kind is Parameter.VAR_KEYWORD:
                add(self.surface, f"{key} **")
            else:
                add(self.surface, f"{key} {parameter.name}", *traits_of(parameter, position))

    def _add_type(self, key, annotation):
        for kind in types_in(annotation):
            if not inspect.isclass(kind):
                if isinstance(kind, str):  # One of a Literal's values.
                    add(self.surface, key, f"may be {kind!r}")
            elif kind in self._class_names:
                add(self.surface, key, f"holds {self._class_names[kind]}")
            elif self._is_private_record(kind):
                self._add_attributes(key, kind)
            elif kind in PLAIN_VALUES:
                add(self.surface, key, f"holds {kind.__name__}")

    def _is_private_record(self, kind):
        return inspect.isclass(kind) and is_ours(kind) and kind not in self._class_names

    def _hints(self, owner):
        return typing.get_type_hints(owner, localns=ForwardNames(self._public, owner))


def is_ours(cls):
    return cls.__module__.partition(".")[0] == "inferry"


def types_in(annotation):
    """`list[int] | None` gives the union, list, int and NoneType. A Literal gives its values."""
    found = [typing.get_origin(annotation) or annotation]
    for argument in typing.get_args(annotation):
        found += types_in(argument)
    return found


def own_members(cls):
    """The public members that Inferry defines, inherited ones included."""
    members = {}
    for base in filter(is_ours, reversed(cls.__mro__)):
        for name, member in vars(base).items():
            if not name.startswith("_") or name in PROTOCOL_METHODS:
                members[name] = member
    return members


def attributes_set_by_init(cls):
    """Read from the bytecode, since most of these classes need a loaded model to be made."""
    names = []
    for base in filter(is_ours, cls.__mro__):
        if inspect.isfunction(vars(base).get("__init__")):
            for instruction in dis.get_instructions(base.__init__):
                if instruction.opname == "STORE_ATTR" and not instruction.argval.startswith("_"):
                    names.append(instruction.argval)
    return names


def constructor_parameters(cls):
    """With each default that a factory makes in the factory's place."""
    fields = ()
    if issubclass(cls, msgspec.Struct):
        fields = msgspec.structs.fields(cls)
    elif dataclasses.is_dataclass(cls):
        fields = dataclasses.fields(cls)
    parameters = dict(inspect.signature(cls).parameters)
    for field in fields:
        if callable(field.default_factory):
            parameters[field.name] = parameters[field.name].replace(default=field.default_factory())
    return list(parameters.values())


def spell_out_keywords(parameters, hints):
    """Replaces `**options: Unpack[SomeTypedDict]` with the keywords that it stands for."""
    spelled = []
    for parameter in parameters:
        annotation = hints.get(parameter.name)
        if typing.get_origin(annotation) is not typing.Unpack:
            spelled.append(parameter)
            continue
        (options,) = typing.get_args(annotation)
        for name in options.__annotations__:
            default = Parameter.empty if name in options.__required_keys__ else ...
            spelled.append(Parameter(name, Parameter.KEYWORD_ONLY, default=default))
    return spelled


def traits_of(parameter, position):
    traits = []
    if parameter.kind is not Parameter.POSITIONAL_ONLY:
        traits.append("keyword")
    if parameter.kind is not Parameter.KEYWORD_ONLY:
        traits.append(f"position {position}")
    if parameter.default is Parameter.empty:
        traits.append(REQUIRED)
    elif isinstance(parameter.default, PLAIN_VALUES):
        traits.append(f"default {parameter.default!r}")
    return traits
