"""The Teller's messages as token ids, and back.

A monologue is all of the Teller's messages in one game, as one sequence: each message's words and then BREAK, with END
after the last message. A message that reaches `message_length` words ends without a BREAK.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from common.data.text import Vocabulary
from common.errors import InputError
from common.padding import END, FIRST_WORD, PAD, START, UNKNOWN

BREAK = FIRST_WORD  # the first word of every Teller's vocabulary is a line break


def message_ends(tokens: Tensor, message_length: int) -> Tensor:
    """Mark the tokens [..., T] after which a new message starts: START, BREAK, and the last word of a full message."""
    positions = torch.arange(tokens.shape[-1], device=tokens.device)
    breaks = (tokens == BREAK) | (tokens == START)
    last_break = torch.where(breaks, positions, -1).cummax(-1).values
    full = (positions - last_break) % message_length == 0
    return breaks | (full & (tokens > END))


@dataclass
class Decoding:
    """The limits on what a Teller says in a game. A checkpoint records its run's."""

    message_length: int = 50  # tokens in a message, its end included
    max_messages: int = 50
    max_length: int = 200  # tokens in all


class Tokenizer:
    def __init__(self, words: list[str], limits: Decoding) -> None:
        if limits.message_length < 2:
            raise InputError("--message-length must be 2 or more, to hold a word and the message's end")
        self.vocabulary = Vocabulary(words)
        self.limits = limits
        self._ids = {word: i for i, word in enumerate(words, FIRST_WORD)}

    def encode(self, messages: list[str]) -> list[int]:
        """Messages -> a monologue. Each message is cut to `message_length` tokens, but the monologue is not cut."""
        tokens = []
        for message in messages:
            words = message.split()[: self.limits.message_length - 1]
            tokens += [self._ids.get(word, UNKNOWN) for word in words]
            tokens.append(BREAK)
        return [*tokens, END]

    def split_messages(self, tokens: Tensor) -> tuple[Tensor, Tensor, list[list[str]]]:
        """Split monologues [B, K, T] into messages. The tokens are copied from the GPU once.

        Returns the tokens cut after `max_messages` messages, a mask of each message's last token, and the messages of
        the B * K games as texts.
        """
        ends = message_ends(tokens, self.limits.message_length)
        ends[..., -1] = tokens[..., -1] > END  # reaching `max_length` ends a message too
        earlier_messages = ends.cumsum(2) - ends.long()
        tokens = tokens.masked_fill(earlier_messages >= self.limits.max_messages, PAD)
        ends = ends & (tokens != PAD)

        both = torch.stack([tokens, ends], 2)
        on_host = both.flatten(0, 1).cpu()  # [B * K, 2, T]
        lengths = (on_host[:, 0] != PAD).sum(1)
        longest = max(1, int(lengths.max()))
        dialogues = []
        for ids, end_marks in on_host[..., :longest].tolist():
            messages = []
            start = 0
            for stop, is_end in enumerate(end_marks, 1):
                if is_end:
                    words = self.vocabulary.decode(ids[start:stop])
                    messages.append(" ".join(words).strip())  # without BREAK's line break
                    start = stop
            dialogues.append(messages)
        return tokens[..., :longest], ends[..., :longest], dialogues
