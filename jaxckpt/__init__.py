"""Fast, checksummed checkpoints for JAX pytrees. The public names are listed in __init__.pyi."""


def __getattr__(name: str) -> object:
    if name == "__version__":
        from importlib.metadata import version

        return version(__name__)
    import lazy_loader

    find, _, names = lazy_loader.attach_stub(__name__, __file__)
    if name not in (*names, "__all__"):
        from jaxckpt.api.counterparts import PACKAGE_ATTRIBUTES

        if name in PACKAGE_ATTRIBUTES:
            raise AttributeError(f"jaxckpt has no {name}. {PACKAGE_ATTRIBUTES[name]}")
    # A star import would otherwise load Orbax, and hide the user's own `orbax`.
    starred = [one for one in names if one != "orbax"]
    return globals().setdefault(name, starred if name == "__all__" else find(name))


def __dir__() -> object:
    return __getattr__("__all__")
