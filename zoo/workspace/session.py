"""A workspace that is open for one command, with that command's options, runtime and listeners."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager

from zoo.config.options import Options, create_runtime, get_workspace_directory, validate_options
from zoo.core.registry import get_registry
from zoo.workspace.display import ProgressDisplay
from zoo.workspace.layout import WorkspaceLayout
from zoo.workspace.repository import RunRepository
from zoo_featurestore.errors import UserError
from zoo_featurestore.runtime.progress import ProgressReporter


class Workspace(WorkspaceLayout):
    """The workspace that `options` names. `listeners` receive the command's hooks, as installed plugins do."""

    def __init__(self, options: Options, *listeners: object) -> None:
        self.options = validate_options(options)
        self.seed = options.get("seed", 0)
        progress = ProgressReporter(
            lambda text: self.hooks.zoo_message(text=text),
            lambda task, done, total: self.hooks.zoo_progress(task=task, done=done, total=total),
        )
        super().__init__(get_workspace_directory(options), progress.log_message)
        if not options.get("quiet"):
            listeners = (self.exit_stack.enter_context(ProgressDisplay()), *listeners)
        self.hooks = get_registry().create_hook_relay(*listeners)
        self.runtime = create_runtime(options, progress)
        self.repository = RunRepository(self, lambda run: self.hooks.zoo_run_finished(run=run))


@contextmanager
def open_workspace(options: Options, *listeners: object) -> Iterator[Workspace]:
    """Open a `Workspace` with `options` and `listeners` for one command. File system errors become `UserError`."""
    workspace = Workspace(options, *listeners)
    try:
        with workspace.exit_stack:
            yield workspace
    except BrokenPipeError:
        raise
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise UserError(
                f"The disk is full, or a quota or file size limit was reached ({os.strerror(error.errno)}). "
                "Free some space (`zoo clean`) or raise the limit, and repeat the command; finished work is kept."
            ) from None
        if error.filename:
            raise UserError(f"{error.filename}: {error.strerror}.") from None
        raise
