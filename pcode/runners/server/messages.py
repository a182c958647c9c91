"""What the coordinator and the other ranks tell each other. Parameters and gradients go through the store instead."""

import io
import pickle
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from pcode.transport.environment import current_world
from pcode.transport.mailbox import Mailbox, PostOffice
from pcode.transport.patience import Patience

COORDINATOR = 0  # its rank; worker i has rank i + 1, and any further ranks serve

# The kinds of messages: the coordinator's that are answered, its one that is not, and those that ranks send unasked.
PREPARE, WORK, BACK_UP, RESTORE, END = "prepare", "work", "back up", "restore", "end"
OPEN = "open"
LEAVE, STOP = "leave", "stop"


@dataclass
class Order:
    worker: int
    batch: int  # which of the worker's own, from 1
    scores: list[str]  # those to report
    buffers: list[torch.Tensor]  # the worker's running statistics, which the coordinator keeps between steps


@dataclass
class Report:
    """Sent once the servers have the gradient."""

    worker: int
    bits_pulled: int
    bits_pushed: int
    samples: int = 0
    scores: dict[str, float] = field(default_factory=dict)
    buffers: list[torch.Tensor] = field(default_factory=list)
    failure: str | None = None  # why there is no gradient


class Channel:
    """Carries any value, its tensors travelling as raw bytes. Every rank opens this, and closes it."""

    def __init__(self, timeout: float) -> None:
        self._office = PostOffice(current_world())
        self._mailbox = Mailbox(self._office, 0, 0, Patience(timeout))

    def send(self, rank: int, kind: str, content: Any = None) -> None:
        packer = _Packer()
        packer.dump(content)
        self._mailbox.send(rank, (kind, packer.file.getvalue()), packer.tensors)
        self._mailbox.has_sent_all()  # frees the messages that have left

    def poll(self) -> tuple[int, str, Any] | None:
        """The sender, kind and content of the next message, if there is one."""
        if not (message := self._mailbox.poll()):
            return None
        kind, packed = message.note
        return message.sender, kind, _Unpacker(packed, message.tensors.__getitem__).load()

    def close(self) -> None:
        self._mailbox.finish_sending()
        self._office.close()


class _Packer(pickle.Pickler):
    def __init__(self) -> None:
        self.file = io.BytesIO()
        self.tensors: list[torch.Tensor] = []
        super().__init__(self.file)

    def persistent_id(self, value: Any) -> int | None:
        if not isinstance(value, torch.Tensor):
            return None
        self.tensors.append(value.detach().cpu().contiguous())
        return len(self.tensors) - 1


class _Unpacker(pickle.Unpickler):
    """It reads only what another rank of this job has written."""

    def __init__(self, packed: bytes, tensor: Callable[[int], torch.Tensor]) -> None:
        super().__init__(io.BytesIO(packed))
        self._tensor = tensor

    def persistent_load(self, number: int) -> torch.Tensor:
        return self._tensor(number)
