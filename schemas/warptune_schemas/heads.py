"""The attention heads of a joined q, k and v, and the tensors that the `rotary` step takes for them."""

from dataclasses import dataclass

from warptune_schemas.arguments import Argument

HEAD_DIMS = range(32, 257, 32)


@dataclass(frozen=True)
class Heads:
    """A row holds the query heads, then the key heads, then as many value heads."""

    dim: int
    query_heads: int
    kv_heads: int
    is_normed: bool
    """Whether each query and key head gets an RMSNorm before it is rotated."""
    cache_length: int | None
    """If set, each row is the next token of its own sequence, and its keys and values go into caches."""

    @property
    def rotated(self) -> int:
        return self.query_heads + self.kv_heads

    @property
    def written(self) -> int:
        """How many heads reach a further output."""
        return self.rotated + self.kv_heads * bool(self.cache_length)

    def operands(self, rows: int, dtype: str) -> tuple[Argument, ...]:
        listed = [Argument(name=name, dtype=dtype, shape=(rows, self.dim)) for name in ("cos", "sin")]
        if self.is_normed:
            listed += [Argument(name=f"{side}_weight", dtype=dtype, shape=(self.dim,)) for side in "qk"]
            listed.append(Argument(name="epsilon_of_heads", dtype="float32", shape=(1,)))
        if self.cache_length:
            listed.append(Argument(name="cache_position", dtype="int64", shape=(1,)))
        return tuple(listed)

    def outputs(self, rows: int, dtype: str) -> tuple[Argument, ...]:
        queries = Argument(name="out_q", dtype=dtype, shape=(rows, self.query_heads * self.dim))
        if not self.cache_length:
            return queries, Argument(name="out_k", dtype=dtype, shape=(rows, self.kv_heads * self.dim))
        shape = rows, self.kv_heads, self.cache_length, self.dim
        return queries, *(Argument(name=f"out_{side}_cache", dtype=dtype, shape=shape) for side in "kv")


def is_cache(argument: Argument) -> bool:
    """Whether it is a further output of which a call writes one position, and keeps the rest."""
    return argument.name.endswith("_cache")
