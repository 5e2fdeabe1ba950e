"""Block tables: the prefix cache, growth, forks and copy-on-write."""

import hashlib
from array import array

from vllm_lora.core.block_pool import BlockPool
from vllm_lora.core.sequence import Sequence
from vllm_lora.step import Capacity


class KVManager:
    """Gives sequences KV blocks. Methods that return False found no room and changed nothing."""

    def __init__(self, capacity: Capacity, prefix_caching: bool) -> None:
        self.pool = BlockPool(capacity.num_blocks)
        self._block_size, self._forks_beams = capacity.block_size, capacity.forks_beams
        self._prefix_caching = prefix_caching and capacity.shares_blocks

    def num_blocks_to_start(self, sequence: Sequence) -> int:
        """The blocks that a waiting sequence and its fellow beams need, cached ones included."""
        return self._num_blocks(len(sequence.token_ids)) + sum(
            self._num_blocks(len(beam.token_ids) - self._num_shared(sequence, beam))
            for beam in sequence.beams[1:]
        )

    def has_room(self, sequence: Sequence) -> bool:
        """Whether `place` would succeed."""
        return self._fits(sequence, self._cached_prefix(sequence))

    def place(self, sequence: Sequence) -> bool:
        """Give a sequence blocks for all its tokens, starting from its longest cached prefix.
        Beams start only if there is room for all of them."""
        cached = self._cached_prefix(sequence)
        if not self._fits(sequence, cached):
            return False
        num_new = self._num_blocks(len(sequence.token_ids)) - len(cached)
        for block in cached:
            self.pool.hold(block)
        sequence.block_table = cached + [self.pool.allocate() for _ in range(num_new)]
        sequence.num_computed = len(cached) * self._block_size
        return True

    def make_writable(self, sequence: Sequence, copies: list[tuple[int, int]]) -> bool:
        """Make the sequence sole holder of every block that its uncomputed tokens fall in."""
        table, length, size = sequence.block_table, len(sequence.token_ids), self._block_size
        current = sequence.num_computed // size
        is_shared = current < len(table) and self.pool.num_holders(table[current]) > 1
        if (length <= len(table) * size and not is_shared) or sequence.is_computed:
            return True
        num_new = self._num_blocks(length) - len(table)
        if num_new + is_shared > self.pool.num_free:
            return False
        if is_shared:
            source, table[current] = table[current], self.pool.allocate()
            copies.append((source, table[current]))
            self.pool.release(source)
        for _ in range(num_new):
            table.append(self.pool.allocate())
        return True

    def advance(self, sequence: Sequence, stop: int) -> None:
        """Count tokens up to `stop` as computed. Blocks that fill are published at once, so
        prompts that arrive together compute their common prefix once."""
        first, last = sequence.num_computed // self._block_size, stop // self._block_size
        if first < last and self._prefix_caching:
            for index in range(first, last):
                self.pool.publish(sequence.block_table[index], self._key(sequence, index))
        sequence.num_computed = stop

    def extend(self, sequence: Sequence, count: int) -> int:
        """Make room past the sequence's end for up to `count` tokens; returns for how many."""
        table, length = sequence.block_table, len(sequence.token_ids)
        for _ in range(min(self._num_blocks(length + count) - len(table), self.pool.num_free)):
            table.append(self.pool.allocate())
        return min(count, len(table) * self._block_size - length)

    def trim(self, sequence: Sequence) -> None:
        """Give back the blocks that hold no computed token."""
        while len(sequence.block_table) > self._num_blocks(sequence.num_computed):
            self.pool.release(sequence.block_table.pop())

    def fork(self, parent: Sequence, child: Sequence) -> None:
        """Share the parent's blocks as far as their tokens agree."""
        child.num_computed = self._num_shared(parent, child)
        child.block_table = self._share(parent, child.num_computed)

    def branch(self, beams: tuple[Sequence, ...], choices: list[tuple[int, int]]) -> None:
        """Turn beam i into `choices[i]`: the index of its parent, and one more token. The beams
        that are left over go out of use."""
        childless = set(beams)
        states: list[tuple[list[int], list[bytes], list[int], int]] = []
        for index, token_id in choices:
            parent = beams[index]
            if parent in childless:
                childless.remove(parent)
                table, num_computed = parent.block_table, parent.num_computed
            else:
                num_computed = parent.num_computed if self._forks_beams else 0
                table = self._share(parent, num_computed)
            token_ids = [*parent.token_ids, token_id]
            states.append((token_ids, [*parent.block_keys], table, num_computed))
        for beam in beams:
            if beam in childless:
                self.release(beam)
        states += [([], [], [], 0) for _ in beams[len(states) :]]
        for beam, state in zip(beams, states, strict=True):
            beam.token_ids, beam.block_keys, beam.block_table, beam.num_computed = state

    def release(self, sequence: Sequence) -> None:
        # The end of a sequence is the part least likely to be wanted again: evict it first.
        for block in reversed(sequence.block_table):
            self.pool.release(block)
        sequence.block_table, sequence.num_computed = [], 0

    def _fits(self, sequence: Sequence, cached: list[int]) -> bool:
        num_held = sum(self.pool.num_holders(block) > 0 for block in cached)
        return self.num_blocks_to_start(sequence) - num_held <= self.pool.num_free

    def _share(self, parent: Sequence, num_tokens: int) -> list[int]:
        table = parent.block_table[: self._num_blocks(num_tokens)]
        for block in table:
            self.pool.hold(block)
        return table

    def _num_shared(self, parent: Sequence, child: Sequence) -> int:
        if not child.beams:
            return len(child.token_ids) - 1  # It repeats the last token to get its own logits.
        if not (self._forks_beams and child.token_ids):
            return 0
        agreed = len(child.request.prompt_token_ids)
        while parent.token_ids[agreed] == child.token_ids[agreed]:  # No two beams are equal.
            agreed += 1
        # Whole blocks only: the parent's next one may be in the prefix cache, with its own tokens.
        return agreed - agreed % self._block_size

    def _cached_prefix(self, sequence: Sequence) -> list[int]:
        # Positions that must yield logits cannot come from the cache.
        limit = sequence.unscored.start if sequence.unscored else len(sequence.token_ids) - 1
        blocks: list[int] = []
        for index in range(limit // self._block_size if self._prefix_caching else 0):
            block = self.pool.find(self._key(sequence, index))
            if block is None:
                break
            blocks.append(block)
        return blocks

    def _key(self, sequence: Sequence, index: int) -> bytes:
        """A block's prefix-cache key: a hash of the adapter, scale, salt and all tokens so far."""
        keys = sequence.block_keys
        while len(keys) <= index:
            parent = keys[-1] if keys else _origin(sequence)
            start = len(keys) * self._block_size
            tokens = array("q", sequence.token_ids[start : start + self._block_size])
            keys.append(hashlib.sha256(parent + tokens.tobytes()).digest())
        return keys[index]

    def _num_blocks(self, num_tokens: int) -> int:
        return -(-num_tokens // self._block_size)


def _origin(sequence: Sequence) -> bytes:
    origin = sequence.digest, sequence.request.lora_scale, sequence.request.cache_salt
    return hashlib.sha256(ascii(origin).encode()).digest()
