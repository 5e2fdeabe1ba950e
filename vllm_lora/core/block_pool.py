"""Reference-counted KV blocks and the prefix cache's index."""

from collections import OrderedDict


class BlockPool:
    """Allocates KV blocks. A cached block that nobody holds stays findable until it is needed."""

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self._holders: dict[int, int] = {}
        self._num_touched = 0  # Blocks from here up have never been handed out.
        self._empty: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # Cached, oldest first.
        self._block_by_key: dict[bytes, int] = {}
        self._key_by_block: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return self.num_blocks - len(self._holders)

    def num_holders(self, block: int) -> int:
        return self._holders.get(block, 0)

    def allocate(self) -> int:
        """Take a block to write to. The caller has checked `num_free`."""
        # Used memory first, so the process grows only when it has something to keep.
        if self._empty:
            block = self._empty.pop()
        elif self._num_touched < self.num_blocks:
            block = self._num_touched
            self._num_touched += 1
        else:
            block, _ = self._idle.popitem(last=False)
            del self._block_by_key[self._key_by_block.pop(block)]
        self._holders[block] = 1
        return block

    def hold(self, block: int) -> None:
        """Add a reference to a block that is held, or that `find` returned."""
        self._idle.pop(block, None)
        self._holders[block] = self.num_holders(block) + 1

    def release(self, block: int) -> None:
        self._holders[block] -= 1
        if self._holders[block] == 0:
            del self._holders[block]
            if block in self._key_by_block:
                self._idle[block] = None
            else:
                self._empty.append(block)

    def publish(self, block: int, key: bytes) -> None:
        """Make a full, held block findable. The first block with some content keeps the key."""
        if key not in self._block_by_key:
            self._block_by_key[key] = block
            self._key_by_block[block] = key

    def find(self, key: bytes) -> int | None:
        return self._block_by_key.get(key)

    def forget_keys(self) -> None:
        self._empty.extend(self._idle)
        self._idle.clear()
        self._block_by_key.clear()
        self._key_by_block.clear()

    def audit(self, holders: dict[int, int]) -> None:
        """Raise `AssertionError` unless exactly these holds exist and no block is lost."""
        assert self._holders == holders
        assert sorted([*self._holders, *self._empty, *self._idle]) == list(range(self._num_touched))
        assert self._key_by_block == {block: key for key, block in self._block_by_key.items()}
        assert set(self._idle) == self._key_by_block.keys() - self._holders.keys()
