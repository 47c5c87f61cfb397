"""Lists the public names, signatures and command-line options: `python tests/support/surface.py`."""

import dataclasses
import inspect

import click

import tileweld
import tileweld.conformance
import tileweld.plugin
from tileweld import cli

#: Only Tileweld makes these, so their constructors are its own affair.
MADE_INSIDE = {"DeviceArray", "Kernel", "Model", "Profile", "Program", "Tensor"}
#: The manual calls these private.
HIDDEN = {"Dim": {"at", "high", "low", "terms"}}


def _parameters(path, function):
    """A line for each parameter, so that a later one with a default adds a line and changes none."""
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        how = "keyword" if parameter.kind is parameter.KEYWORD_ONLY else f"{parameter.kind.name.lower()} {position}"
        required = parameter.default is parameter.empty and not parameter.kind.name.startswith("VAR")
        default = "required" if required else "any" if parameter.default is parameter.empty else repr(parameter.default)
        yield f"{path}({parameter.name}) {how.replace('positional_or_keyword', 'position')}: {default}"


def _class(path, kind):
    bases = [base for base in kind.__mro__ if base.__module__.startswith("tileweld")]
    yield from (f"{path} is a {base.__name__}" for base in bases[1:] if issubclass(base, Exception))
    if kind.__name__ not in MADE_INSIDE and any({"__init__", "__new__"} & vars(base).keys() for base in bases):
        yield from _parameters(path, kind)
    names = {name for base in bases for name in vars(base)}
    names |= {field.name for field in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else set()
    names -= HIDDEN.get(kind.__name__, set())
    for name in sorted(name for name in names if not name.startswith("_")):
        yield f"{path}.{name}" + " required" * (name in getattr(kind, "__abstractmethods__", ()))
        if inspect.isfunction(member := getattr(kind, name, None)):
            yield from _parameters(f"{path}.{name}", member)


def _command(path, command):
    yield path
    context = click.Context(command)
    for option in command.params:
        choices = getattr(option.type, "choices", ())
        for name in (*option.opts, *option.secondary_opts):
            yield f"{path} {name}" + " (flag)" * getattr(option, "is_flag", False) + " required" * option.required
            yield from (f"{path} {name} {choice}" for choice in choices)
    for name in command.list_commands(context) if isinstance(command, click.Group) else ():
        yield from _command(f"{path} {name}", command.get_command(context, name))


def surface():
    for module in (tileweld, tileweld.plugin, tileweld.conformance):
        for name in sorted(module.__all__):
            yield (path := f"{module.__name__}.{name}")
            if inspect.isclass(value := getattr(module, name)):
                yield from _class(path, value)
            elif inspect.isfunction(value):
                yield from _parameters(path, value)
    for name, hook in vars(tileweld.plugin.hooks).items():
        if name.startswith("tileweld_"):
            yield from (f"hook {name}", *_parameters(f"hook {name}", hook))
    yield from _command("$ tileweld", cli.tileweld)


if __name__ == "__main__":
    print(*surface(), sep="\n")
