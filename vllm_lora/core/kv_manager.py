"""Block tables: the prefix cache, growth, forks and copy-on-write."""

import hashlib
from array import array

from vllm_lora.core.block_pool import BlockPool
from vllm_lora.core.sequence import Sequence


class KVManager:
    """Methods that return False found no room and changed nothing."""

    def __init__(self, num_blocks: int, block_size: int, prefix_caching: bool) -> None:
        self.pool = BlockPool(num_blocks)
        self._block_size = block_size
        self._prefix_caching = prefix_caching

    def place(self, sequence: Sequence) -> bool:
        """Give a sequence blocks for all its tokens, starting from its longest cached prefix."""
        cached = self._cached_prefix(sequence)
        num_new = self._num_blocks(len(sequence.token_ids)) - len(cached)
        num_revived = sum(self.pool.num_holders(block) == 0 for block in cached)
        if num_new + num_revived > self.pool.num_free:
            return False
        for block in cached:
            self.pool.hold(block)
        sequence.block_table = cached + [self.pool.allocate() for _ in range(num_new)]
        sequence.num_computed = len(cached) * self._block_size
        return True

    def make_writable(self, sequence: Sequence, copies: list[tuple[int, int]]) -> bool:
        """Make the sequence sole holder of every block that its uncomputed tokens fall in."""
        table, current = sequence.block_table, sequence.num_computed // self._block_size
        is_shared = current < len(table) and self.pool.num_holders(table[current]) > 1
        num_new = self._num_blocks(len(sequence.token_ids)) - len(table)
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
        if self._prefix_caching:
            for index in range(sequence.num_computed // self._block_size, stop // self._block_size):
                self.pool.publish(sequence.block_table[index], self._key(sequence, index))
        sequence.num_computed = stop

    def fork(self, parent: Sequence, child: Sequence) -> None:
        """Share the parent's blocks. The child repeats the last token to get its own logits."""
        child.num_computed = len(child.token_ids) - 1
        child.block_table = parent.block_table[: self._num_blocks(child.num_computed)]
        for block in child.block_table:
            self.pool.hold(block)

    def release(self, sequence: Sequence) -> None:
        # The end of a sequence is the part least likely to be wanted again: evict it first.
        for block in reversed(sequence.block_table):
            self.pool.release(block)
        sequence.block_table, sequence.num_computed = [], 0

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
        """A hash of all that shapes a block: adapter, scale, salt and every token so far."""
        keys, request = sequence.block_keys, sequence.request
        while len(keys) <= index:
            origin = sequence.digest, request.lora_scale, request.cache_salt
            parent = keys[-1] if keys else hashlib.sha256(ascii(origin).encode()).digest()
            start = len(keys) * self._block_size
            tokens = array("q", sequence.token_ids[start : start + self._block_size])
            keys.append(hashlib.sha256(parent + tokens.tobytes()).digest())
        return keys[index]

    def _num_blocks(self, num_tokens: int) -> int:
        return -(-num_tokens // self._block_size)
