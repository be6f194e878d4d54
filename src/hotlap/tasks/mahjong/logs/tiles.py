"""Tiles as numbers. The engine numbers the 136 tiles so that `tile // 4` is the kind, and the first five is red.

A log doesn't say which copy a tile is, so each name stands for the first copy that has it.
"""

HONOURS = "ESWNPFC"
REDS = frozenset({16, 52, 88})
PLAIN = [tile + (tile in REDS) for tile in range(0, 136, 4)]  # This has the first tile of each kind that is not red.

TILES = dict(zip([f"{number}{suit}" for suit in "mps" for number in range(1, 10)] + list(HONOURS), PLAIN, strict=True))
TILES |= dict(zip(("5mr", "5pr", "5sr"), sorted(REDS), strict=True))
NAMES = {tile: name for name, tile in TILES.items()}
# Converters from Tenhou and Mahjong Soul sometimes keep those sites' names for red fives and honours.
TILES |= {f"0{suit}": TILES[f"5{suit}r"] for suit in "mps"}
TILES |= {f"{number}z": TILES[name] for number, name in enumerate(HONOURS, 1)}
