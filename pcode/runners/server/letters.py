"""Control messages between the coordinator and the other ranks."""

import io
import pickle
from collections.abc import Callable
from typing import Any

import torch

from pcode.transport.environment import current_world
from pcode.transport.mailbox import Mailbox, PostOffice
from pcode.transport.patience import Patience


class Letters:
    """Any value, its tensors travelling as raw bytes. Every rank opens this, and closes it."""

    def __init__(self, timeout: float) -> None:
        self._office = PostOffice(current_world())
        self._mailbox = Mailbox(self._office, 0, 0, Patience(timeout))

    def send(self, rank: int, kind: str, content: Any = None) -> None:
        packer = _Packer()
        packer.dump(content)
        self._mailbox.send(rank, (kind, packer.file.getvalue()), packer.tensors)
        self._mailbox.has_sent_all()  # frees the letters that have left

    def poll(self) -> tuple[int, str, Any] | None:
        """The sender, kind and content of the next letter, if there is one."""
        if not (letter := self._mailbox.poll()):
            return None
        kind, packed = letter.note
        return letter.sender, kind, _Unpacker(packed, letter.tensors.__getitem__).load()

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
