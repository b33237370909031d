"""List the public names, signatures, commands and flags: python -m tests.compatibility.surface."""

import dataclasses
import inspect
import typing

import typer.main

import jaxckpt
from jaxckpt.cli.commands import app

MADE_BY_USERS = jaxckpt.Run, jaxckpt.PerProcess, jaxckpt.Opaque, jaxckpt.Stateful, jaxckpt.From
MADE_BY_USERS += jaxckpt.orbax.Save, jaxckpt.orbax.Restore


def signature(function):
    found = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in found.parameters.values() if p.name != "self"]
    return str(inspect.Signature(bare))


def members(name, cls):
    fields = (
        [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    )
    for member in sorted({*vars(cls), *fields}):
        value = vars(cls).get(member)
        if not member.startswith("_"):
            yield f"{name}.{member}{signature(value) if inspect.isfunction(value) else ''}"


def describe(name, thing):
    if inspect.ismodule(thing):
        for member in thing.__all__:
            yield from describe(f"{name}.{member}", getattr(thing, member))
    elif inspect.isclass(thing) and issubclass(thing, Exception):
        yield f"{name} < {', '.join(base.__name__ for base in thing.__bases__)}"
    elif inspect.isclass(thing):
        yield name + (signature(thing) if thing in MADE_BY_USERS else "")
        yield from members(name, thing)
    else:
        yield name + signature(thing)
        if thing in (jaxckpt.convert, jaxckpt.diff, jaxckpt.inspect, jaxckpt.verify):
            returned = typing.get_type_hints(thing)["return"]
            yield from members(f"{name}()", returned)


def surface():
    yield from describe("jaxckpt", jaxckpt)
    yield from describe("jaxckpt.orbax", jaxckpt.orbax)
    group = typer.main.get_command(app)
    for name, command in [("", group), *sorted(group.commands.items())]:
        for parameter in command.params:
            yield " ".join(["$ jaxckpt", name, *parameter.opts]).replace("  ", " ")


if __name__ == "__main__":
    print(*surface(), sep="\n")
