"""Finding out where a command's ranks run."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import click

from aggbench.errors import InputError

if TYPE_CHECKING:
    from aggbench.bench.site import Site

_LEADERS_OWN = ("output", "force", "style")


@contextmanager
def joined() -> Iterator["Site"]:
    """Under a launcher, all processes must have been given the same command."""
    from aggbench.bench import site

    context = click.get_current_context()
    options = {
        option.opts[0]: context.params[option.name]
        for option in context.command.params
        if option.name is not None and option.name not in _LEADERS_OWN
    }
    spelt = {k: ", ".join(map(str, v)) if isinstance(v, tuple) else v for k, v in options.items()}
    found, is_early = site.find(), False
    try:
        found.require_same({"the command": context.command.name} | spelt)
        yield found
    except (InputError, click.ClickException, SystemExit):  # All processes end like this at once.
        raise
    except BaseException:
        is_early = True
        raise
    finally:
        found.close(is_early)
