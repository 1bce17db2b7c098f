"""A server that pays for upstream's imports once, and forks for each request.

A request is a line of JSON on stdin. Its reply is a line on stdout, `ID STATUS`. What it made,
`result.json` or `error.txt`, and all that it printed, `log.txt`, are in the folder that it names.
"""

import functools
import json
import os
import re
import signal
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from .conversion import Conversion
from .refusals import Refused


@dataclass(frozen=True)
class Request:
    """A survey of the conversion, or the generation of one `group` of its pieces."""

    id: int
    folder: str
    arguments: list[str]
    trust_remote_code: bool
    group: str | None
    seconds: int


# A converter of pickled weights holds them all in memory, so few are kept.
@functools.lru_cache(maxsize=2)
def prepare(arguments: tuple[str, ...], trust_remote_code: bool) -> Conversion:
    os.environ["TORCH_FORCE_WEIGHTS_ONLY_LOAD"] = str(int(not trust_remote_code))
    os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = str(int(trust_remote_code))
    return Conversion(arguments)


def explain(error: BaseException) -> str:
    """What an exception of a converter means."""
    last = traceback.extract_tb(error.__traceback__)[-1]
    if isinstance(error, AttributeError) and last.name == "__getattr__":
        return f"it needs the key `{error}`, which config.json lacks"
    if missing := re.fullmatch("Can't find key: (.*)", str(error)):
        return f"it needs the tensor {missing[1]}, which the checkpoint lacks"
    if isinstance(error, AssertionError) and not str(error):
        return f"the model fails its check `{last.line}`"
    plain = type(error) in (Refused, RuntimeError, ValueError, NotImplementedError)
    return str(error) if plain else f"{type(error).__name__}: {error}"


def report_failure(folder: Path, error: BaseException) -> None:
    if not isinstance(error, Refused):
        traceback.print_exception(error)
    (folder / "error.txt").write_text(explain(error))


def fork(work: Callable[[], None], folder: Path) -> int:
    """Runs `work` in a child that never returns."""
    child = os.fork()
    if child == 0:
        try:
            work()
        except BaseException as error:  # noqa: BLE001 - mlkiln is told of any failure
            report_failure(folder, error)
            os._exit(1)
        finally:
            os._exit(0)
    return child


def serve(request: Request, replies: int) -> None:
    folder = Path(request.folder)

    def reply(status: int) -> None:
        os.write(replies, f"{request.id} {status}\n".encode())

    with open(folder / "log.txt", "wb") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    try:
        conversion = prepare(tuple(request.arguments), request.trust_remote_code)
    except (Exception, SystemExit) as error:  # noqa: BLE001 - the server outlives a bad model
        report_failure(folder, error)
        return reply(1 << 8)  # The wait status of an exit with 1.

    def work() -> None:
        signal.alarm(request.seconds)
        conversion.enter(folder)
        group = request.group
        result = conversion.survey() if group is None else conversion.generate(group)
        (folder / "result.json").write_text(json.dumps(result))

    # The watcher replies even if the kernel kills the worker for lack of memory.
    def watch() -> None:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        reply(os.waitpid(fork(work, folder), 0)[1])

    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    fork(watch, folder)


def main() -> None:
    replies = os.dup(1)
    for line in sys.stdin:
        serve(Request(**json.loads(line)), replies)


main()
