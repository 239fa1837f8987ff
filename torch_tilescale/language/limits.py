"""How large a program may be. Past these, compiling would take minutes or run out of stack."""

MAX_TILE_ELEMENTS = 1 << 18
MAX_STATEMENTS, MAX_TILE_OPERATIONS = 2_000, 400
MAX_UNROLLED_ITERATIONS = 16_384
# Of run-time blocks, and of macros.
MAX_NESTING = 64
MAX_EXPRESSION_NODES, MAX_EXPRESSION_DEPTH = 10_000, 200
