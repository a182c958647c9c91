"""A parameter-server run on real ranks. Rank 0 coordinates and serves, the next n work, and the rest serve."""

import traceback
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from pcode.build.plan import Plan
from pcode.errors import InputError, RunError, require
from pcode.problems.engines.base import Buffers
from pcode.problems.saved_models import as_module
from pcode.runners import session, signals
from pcode.runners.result import Result
from pcode.runners.server.crew import crew_of_ranks
from pcode.runners.server.letters import Letters
from pcode.runners.server.member import Member
from pcode.runners.server.messages import COORDINATOR
from pcode.runners.server.ranks import Ranks
from pcode.runners.watchers import Watcher
from pcode.runs.recorder import logging_on
from pcode.transport.base import AgreedError, Transport
from pcode.transport.patience import SilentRankError


@dataclass
class Ending:
    """What every rank learns of the run's end."""

    result: Result | None = None
    buffers: Buffers | None = None
    error: BaseException | None = None


def execute(plan: Plan, transport: Transport, folder: Path | None, watcher: Watcher, collect: bool = True) -> Result:
    """Every rank calls this, and returns the result or raises the coordinator's error. Any other ends the job."""
    require(plan.settings.backend == "mpi", "The parameter server's ranks talk through MPI. Leave --backend out.")
    letters = Letters(plan.settings.timeout)
    try:
        if transport.rank == COORDINATOR:
            ending = _coordinate(Ranks(plan, transport.size, letters), folder, watcher, collect)
        else:
            ending = _take_part(Member(plan, transport, letters), transport.rank)
        letters.close()
    except BaseException as error:
        watcher.failed(error, f"On rank {transport.rank}: {_in_words(error)}")
        transport.abort(2 if isinstance(error, InputError) else 1)
        raise
    if ending.error:
        raise ending.error
    assert ending.result
    return ending.result


def _coordinate(crew: Ranks, folder: Path | None, watcher: Watcher, collect: bool) -> Ending:
    token = crew_of_ranks.set(crew)
    with signals.deferred(lambda: setattr(crew, "is_interrupted", True)):
        try:
            result = session.execute(crew.plan, Transport(), folder, watcher, collect)
        except (InputError, RunError, signals.Interrupted) as error:
            ending = told = Ending(error=AgreedError(str(error)) if isinstance(error, InputError) else error)
        else:
            ending, told = Ending(result), Ending(replace(result, parameters=None, _build_model=None))
            if told.result and result.parameters is not None:
                told.result.parameters, told.buffers = result.parameters[:1], dict(result.model().named_buffers())
        finally:
            crew_of_ranks.reset(token)
        crew.dismiss(told)
    return ending


def _take_part(member: Member, rank: int) -> Ending:
    with logging_on(rank):
        ending: Ending = member.take_part()
    if ending.result and ending.result.parameters is not None and member.problem:
        row = ending.result.parameters[0]
        ending.result._build_model = partial(as_module, member.problem, row, ending.buffers or {})
    return ending


def _in_words(error: BaseException) -> str:
    if isinstance(error, SilentRankError):
        return f"{error} If a step can take that long, raise --timeout."
    return str(error) if isinstance(error, InputError | RunError) else "".join(traceback.format_exception(error))
