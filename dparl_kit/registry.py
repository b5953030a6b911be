"""The five choices that make a method, by name. The built-in ones are registered just as a user's are."""

from collections.abc import Callable, Iterable

from dparl_kit.errors import UserError, require_one_of


class Registry[T: Callable[..., object]]:
    """The values that one setting can take: subclasses of `base` or, without one, functions."""

    def __init__(self, setting: str, base: type | None = None) -> None:
        self.setting = setting
        self.base = base
        self.choices: dict[str, T] = {}
        self.built_in: dict[str, frozenset[str]] = {}  # the settings that each of them reads

    def register(self, name: str) -> Callable[[T], T]:
        """A decorator that makes a class or function available under `name`. Using the name again replaces it."""
        if not isinstance(name, str) or not name.isidentifier() or name in self.built_in:
            raise UserError(
                f"Give register_{self.setting} a name of letters, digits and _, other than {', '.join(self.built_in)}."
            )

        def decorate(choice: T) -> T:
            if self.base is not None and not (isinstance(choice, type) and issubclass(choice, self.base)):
                raise UserError(f"{self.setting}={name} must be a subclass of dk.{self.base.__name__}.")
            if not callable(choice):
                raise UserError(f"{self.setting}={name} must be a function.")
            self.choices[name] = choice
            return choice

        return decorate

    def provide(self, name: str, reads: Iterable[str] = ()) -> Callable[[T], T]:
        """`register` for a built-in choice, which also says what settings are its own."""
        self.built_in.pop(name, None)  # its module is being reloaded
        decorate = self.register(name)
        self.built_in[name] = frozenset(reads)
        return decorate

    def __getitem__(self, name: str) -> T:
        require_one_of(f"{self.setting} (your own must be registered first)", name, self.choices)
        return self.choices[name]

    def settings_read(self, name: str) -> frozenset[str] | None:
        """The settings that are this choice's own. `None` for a user's, which may read any."""
        return self.built_in.get(name)
