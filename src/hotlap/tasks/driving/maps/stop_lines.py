"""Where a map's stop lines lie: at its own signals or, if it has none, at the ways into its junctions."""

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from hotlap.tasks.driving.maps.packing import MapNotes

# A line's kind. Each world decides anew whether the junction of a PLACED line has lights, stop signs or neither.
LIGHT, STOP_SIGN, PLACED = range(3)
# The lights of one `junction` take turns: it has `phases` of them, and a line is green in its own `phase`.
STOP_LINE = np.dtype(
    [(name, "f8") for name in ("x", "y", "z", "cos", "sin")]
    + [(name, "i8") for name in ("node", "kind", "junction", "phase", "phases")]
)
SAME_WAY = np.cos(np.radians(35))  # Two directions with a greater cosine than this are those of one road.
FEWEST_ROADS = 3  # Where fewer roads lead in, lanes only merge or part, as at a roundabout, and get no signal.
ONE_JUNCTION = 40.0  # Lights that stand before no junction take turns if they are within this many metres.
LONGEST_WAY = 100  # No way through a junction has more nodes.
REPEAT = 8  # A signal within this many nodes before another is the same one, as on a pole and overhead.


def place_keys(x: np.ndarray, y: np.ndarray, z: np.ndarray, heading: np.ndarray) -> np.ndarray:
    """Return points [n, 5] that are near each other if both their places and their headings are."""
    return np.column_stack([x, y, z, 4 * np.cos(heading), 4 * np.sin(heading)])


def stop_lines(nodes: np.ndarray, links: np.ndarray, notes: MapNotes) -> np.ndarray:
    """Return one map's STOP_LINEs. `links` [2, n] has each node's number above that of a node that follows it."""
    at, kinds, junctions = (_of_signals if notes.signals else _at_junctions)(nodes, links, notes)
    lines = np.zeros(len(at), STOP_LINE)
    lines["node"], lines["kind"], lines["junction"] = at, kinds, junctions
    lines["cos"], lines["sin"] = np.cos(nodes["heading"][at]), np.sin(nodes["heading"][at])
    for axis in "xyz":
        lines[axis] = nodes[axis][at]
    lines = lines[np.argsort(junctions, kind="stable")]
    kept = [lines[:0]]
    for own in np.split(lines, np.flatnonzero(np.diff(lines["junction"])) + 1) if len(lines) else ():
        directions = own["cos"] + 1j * own["sin"]
        own["phase"] = _groups(directions, both_ways=True)
        own["phases"] = max(2, own["phase"].max() + 1)  # A light that stands alone is red as long as it is green.
        if notes.signals or _groups(directions, both_ways=False).max() + 1 >= FEWEST_ROADS:
            kept.append(own)
    return np.concatenate(kept)


def _at_junctions(nodes: np.ndarray, links: np.ndarray, notes: MapNotes) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the last node before a junction in each lane, with each one's kind of line and junction."""
    before, after = _entries(links, notes)
    at, first = np.unique(before, return_index=True)
    return at, np.full(len(at), PLACED), notes.junctions[after[first]]


def _of_signals(nodes: np.ndarray, links: np.ndarray, notes: MapNotes) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the node of each of the file's signals, with its kind and the number of the group that it is in."""
    tree = KDTree(place_keys(nodes["x"], nodes["y"], nodes["z"], nodes["heading"]))
    at = tree.query(place_keys(*np.array([each.pose for each in notes.signals]).T))[1]
    # Many files repeat a signal on each way through a junction. Its line belongs before they part.
    earlier = np.arange(len(nodes))
    earlier[links[1]] = links[0]
    for _ in range(LONGEST_WAY):
        at = np.where(notes.junctions[at] >= 0, earlier[at], at)
    kinds: dict[int, int] = {}
    for node, each in zip(at.tolist(), notes.signals, strict=True):  # A stop sign beside a light is for when it fails.
        kinds[node] = min(kinds.get(node, STOP_SIGN), LIGHT if each.is_light else STOP_SIGN)
    junctions = dict.fromkeys(kinds, -1)
    for node in junctions:
        ahead = node
        for _ in range(REPEAT):
            if not nodes["branches"][ahead] or (ahead := int(nodes["next"][ahead, 0])) == node:
                break
            if (junction := notes.junctions[ahead]) >= 0:
                junctions[node] = junction
                break
            if ahead in kinds:
                kinds[ahead] = min(kinds[ahead], kinds.pop(node))
                break
    at = np.array(list(kinds))
    groups = np.array([junctions[node] for node in kinds])
    if len(alone := np.flatnonzero(groups < 0)):
        pairs = KDTree(tree.data[at[alone], :3]).query_pairs(ONE_JUNCTION, output_type="ndarray").T
        near = coo_array((np.ones(pairs.shape[1]), pairs), (len(alone), len(alone)))
        groups[alone] = groups.max() + 1 + connected_components(near, directed=False)[1]
    return at, np.array(list(kinds.values())), groups


def _entries(links: np.ndarray, notes: MapNotes) -> np.ndarray:
    """Return the links [2, n] that lead into a junction."""
    before, after = notes.junctions[links]
    return links[:, (before < 0) & (after >= 0)]


def _groups(directions: np.ndarray, both_ways: bool) -> np.ndarray:
    """Number the directions, which are complex, so that those of one road get the same number."""
    numbers = np.full(len(directions), -1)
    while (left := numbers < 0).any():
        cosines = (directions / directions[left.argmax()]).real
        numbers[left & ((abs(cosines) if both_ways else cosines) > SAME_WAY)] = numbers.max() + 1
    return numbers
